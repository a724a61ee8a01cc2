"""The CUDA runtime layer: refusals, copies, the graph's shape, threads and forks."""

import ctypes
import functools
import gc
import os
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import minidnn as md
from minidnn import _native, parallel
from minidnn.cli import doctor
from minidnn.diagnostics import selfcheck, workload
from minidnn.engine import devices
from minidnn.engine.model import model_of
from minidnn.engine.samples import Samples
from minidnn.errors import DeviceError
from minidnn.training import feed
from minidnn.util import tensors
from scripts import time_tiles
from tests import emulator
from tests.core.examples import assert_same_bits, data, state
from tests.kernels import harness, targets, test_attention, test_conv

MULTIPROCESSORS, PRODUCT_THREADS = 132, 128
H100 = {"driver": 13000, "count": 2, "capability": 90, "full": -1}


@pytest.fixture(params=["emulator", *["gpu"] * bool(targets.gpus())])
def backend(request):
    return emulator.backend() if request.param == "emulator" else devices.cuda()


@pytest.fixture
def controls():
    return ctypes.CDLL(str(emulator.backend().library))


@pytest.fixture
def emulate(controls):
    yield lambda **changes: controls.emulate_machine(*(H100 | changes).values())
    controls.emulate_machine(*H100.values())


def doubling(device, length):
    """A program that sets y to 2 x."""
    x, y = (tensors.zeros(device, "f32", (1, 1, length // 8, 8)) for _ in range(2))
    return device.compile([_native.op("PointwiseForward", x=x, epilogue={"addend": x}, y=y)]), x, y


@pytest.mark.parametrize(
    ("machine", "index", "reason"),
    [
        ({"driver": 0}, 0, "no NVIDIA driver is installed"),
        ({"driver": 12040}, 0, "supports CUDA 12.4, but minidnn was built with 13.0"),
        ({"count": 0}, 0, "finds no device"),
        ({}, 2, "no CUDA device 2; this machine has 2"),
        ({"capability": 61}, 0, r"cannot run on CUDA emulator \(sm_61\)"),
        ({"full": 1}, 1, "cudaSetDevice failed: out of memory; another job"),
    ],
)
def test_a_card_that_cannot_be_used_says_why(emulate, machine, index, reason):
    emulate(**machine)
    with pytest.raises(DeviceError, match=reason):
        emulator.backend(index=index).open()


@pytest.mark.parametrize(
    ("status", "kind", "reason"),
    [
        (2, devices.FullDeviceError, "cudaFuncGetAttributes failed: out of memory; another job"),
        (999, DeviceError, "'emulator': cudaFuncGetAttributes failed"),
        *((status, DeviceError, "this build cannot run on") for status in (98, 209, 221, 222)),
    ],
)
def test_only_missing_code_is_blamed_on_the_build(controls, status, kind, reason):
    controls.emulate_load_failure(status)
    try:
        with pytest.raises(kind, match=reason):
            emulator.backend().open()
    finally:
        controls.emulate_load_failure(0)


@pytest.mark.parametrize("has_driver", [False, True])
def test_auto_passes_over_a_full_card_and_says_why_once(emulate, monkeypatch, tmp_path, caplog, has_driver):
    emulate(full=0)
    monkeypatch.setattr(devices, "cuda", lambda index: emulator.backend(index=index))
    monkeypatch.setattr(devices, "NVIDIA_DRIVER", tmp_path if has_driver else tmp_path / "missing")
    devices._warn_once.cache_clear()
    assert [devices.choose("auto").name for _ in range(2)] == ["cpu", "cpu"]
    assert len(caplog.messages) == has_driver
    assert all(re.fullmatch("running on the CPU: .*out of memory.*", line) for line in caplog.messages)


@pytest.mark.parametrize("full", [0, 1])
def test_doctor_lists_a_full_card_among_the_others(emulate, monkeypatch, capsys, full):
    emulate(full=full)
    monkeypatch.setattr(devices, "cuda", lambda index: emulator.backend(index=index))
    monkeypatch.setattr(selfcheck, "full", lambda device: [])
    doctor.command()
    cards = re.findall(r"^cuda:\d.*", capsys.readouterr().out, re.MULTILINE)
    assert len(cards) == 2 and "out of memory" in cards[full] and "sm_90" in cards[1 - full]


@pytest.mark.parametrize(("capability", "percent"), [(75, 100), (80, 100), (86, 100), (90, 71)])
def test_the_carveout_is_164_kb_or_all_there_is(emulate, controls, capability, percent):
    emulate(capability=capability)
    doubling(emulator.backend().open(), 8)
    assert controls.emulator_carveout() == percent


def test_the_tiling_follows_the_cards_shared_memory(emulate, controls):
    """The emulated cards differ in nothing else."""
    controls.emulator_grids.restype = ctypes.c_char_p
    grids = {}
    for capability in (80, 86, 90):
        emulate(capability=capability)
        compile_step(md.models.mnist(device=emulator.backend(), precision="bf16"), 128)
        grids[capability] = controls.emulator_grids()
    assert grids[80] == grids[90] != grids[86]


@pytest.mark.parametrize(("capability", "bf16", "tiles"), [(75, False, 3), (86, True, 9)])
def test_every_tile_fits_smaller_cards(emulate, capability, bf16, tiles):
    emulate(capability=capability)
    assert emulator.backend().open(bf16=True).bf16 == bf16
    (case,) = harness.cases(test_conv.conv_backward, {"small": {"x": (1, 6, 6, 8), "w": (3, 3, 32), "padding": 1}})
    for tile in range(tiles):
        assert harness.check(case, targets.Target("small", emulator.backend, "bf16").with_options(tile=tile))


def test_a_kernel_may_be_launched_with_less_shared_memory_than_before():
    """The first layer normalisation's gradient comes last, and its blocks take fewer pixels."""
    layers = [md.LayerNorm(), md.Conv(8, 1), md.LayerNorm()]
    x, dy = (np.random.default_rng(0).standard_normal((2, 6, 6, c), np.float32) for c in (1024, 8))
    actual, expected = (
        md.ops.run_layers(layers, x, dy, device=d) for d in (emulator.backend(multiprocessors=1), "cpu")
    )
    harness.assert_close("dx", actual["dx"], expected["dx"])


def test_attention_fits_turings_shared_memory(emulate):
    emulate(capability=75)
    small = {"small": {"tokens": 5, "heads": 1, "size": 8}}
    for op in (test_attention.attention_forward, test_attention.attention_backward):
        assert harness.check(*harness.cases(op, small), targets.Target("turing", emulator.backend, "bf16"))


def test_the_peak_follows_from_the_cards_attributes():
    """NVIDIA gives the H100 SXM 67 TFLOP/s in fp32 and 3.35 TB/s."""
    assert emulator.backend().open().peak() == pytest.approx((67e12, 3.35e12), rel=0.01)


def test_running_out_of_memory_names_the_size_and_harms_nothing(backend):
    device = backend.open()
    with pytest.raises(
        MemoryError, match=r"cannot allocate 104857\d MiB on the GPU, which has \d+ MiB of \d+ MiB free"
    ):
        device.allocate(1 << 40)
    assert not tensors.zeros(device, "f32", (1, 1, 1, 8)).read().any()


def compile_step(net, batch_size):
    """Nothing runs."""
    return model_of(net).compile(md.Settings().task(batch_size, "u8", 3))


def test_the_advised_batch_fits_with_its_scratch():
    """The gradient behind a fused pool is scratch that the planner does not see, and here outweighs the arena."""

    def attempt(batch_size):
        layers = [md.Conv(64, 1), md.MaxPool(2), md.Dense(2)]
        try:
            compile_step(md.Network(layers, (64, 64, 3), device=emulator.backend(), precision="fp32"), batch_size)
        except md.OutOfMemoryError as error:
            return str(error)
        return "compiled"

    advice = re.fullmatch(r"a batch of 8,000 needs over .* MiB on the GPU.* a batch size of (.*) fits", attempt(8000))
    gc.collect()
    assert attempt(int(advice[1].replace(",", ""))) == "compiled"


def test_scratch_is_written_before_it_is_read():
    """It starts as NaN. Split sums, a fused pool, batch norm, clipping and a loss of several blocks all use it."""
    layers = [md.Conv(8, 1), md.MaxPool(2), md.BatchNorm(), md.Dense(3)]
    net = md.Network(layers, (2, 2, 3), device=emulator.backend(split=3))
    assert np.isfinite(net.train_step(*data(net, 300), md.SGD(lr=0.01, clip=1.0)))
    assert all(np.isfinite(values).all() for values in state(net).values())


@pytest.mark.parametrize(("spare_mib", "resident"), [(200, True), (8, False)])
def test_data_streams_if_it_leaves_no_room_for_scratch(monkeypatch, spare_mib, resident):
    """The data takes 144 MiB, and the scratch behind the pool 128."""
    monkeypatch.setattr(feed, "RESIDENT_SHARE", 1)
    layers = [md.Conv(64, 1), md.MaxPool(2), md.Dense(2)]
    engine = model_of(md.Network(layers, (64, 64, 3), device=emulator.backend(), precision="fp32"))
    samples = Samples(np.zeros((12_288, 64, 64, 3), np.uint8), engine.graph.input)
    task = md.Settings().task(128, "u8", 3)
    planned = engine._bytes_needed(engine.plan(replace(task, steps=96, batches=96, samples=samples.count)), ())
    gc.collect()
    _ballast = engine.device.allocate(engine.device.free_memory() - planned - (spare_mib << 20))
    labels = np.zeros(samples.count, np.int32)
    assert feed.Feed(engine, task, samples, labels, None, parallel.World()).resident == resident


@pytest.mark.parametrize("failing_rows", [4, 2], ids=["whole", "last"])
def test_falling_back_to_streaming_changes_no_bit(monkeypatch, failing_rows):
    nets = [md.Network([md.Dense(3)], (3,), device=emulator.backend()) for _ in range(2)]
    compile_task, refused = model_of(nets[1]).compile, []

    def refuse_resident(task, given=None):
        if task.samples and task.rows == failing_rows:
            refused.append(task)
            raise md.OutOfMemoryError
        return compile_task(task, given)

    monkeypatch.setattr(model_of(nets[1]), "compile", refuse_resident)
    for net in nets:
        net.fit(*data(net, 10), batch_size=4, progress=False)
    assert refused
    assert_same_bits(*map(state, nets))


@pytest.mark.parametrize(("build", "batch_size"), [(md.models.mnist, 128), (md.models.stl10, 64)], ids=["A.2", "A.1"])
def test_the_papers_convolutions_fill_an_h100(controls, build, batch_size):
    compile_step(build(device=emulator.backend(), precision="bf16"), batch_size)
    controls.emulator_grids.restype = ctypes.c_char_p
    grids = [map(int, line.split()) for line in controls.emulator_grids().splitlines()]
    blocks = [across * down for across, down, threads in grids if threads == PRODUCT_THREADS]
    # Eight convolutions come first and last. Their two gradients run side by side, and the first has only one.
    pairs = [dx + dw for dx, dw in zip(blocks[-15:-1:2], blocks[-14::2], strict=True)]
    assert min(*blocks[:8], *pairs, blocks[-1]) >= 0.95 * MULTIPROCESSORS


@pytest.mark.parametrize(("length", "rounds"), [(8, 40), (40_000, 20)], ids=["small", "large"])
def test_writes_keep_their_place_among_runs(backend, length, rounds):
    """More writes than the ring has slots, from one array that changes at once, with no wait between."""
    device = backend.open()
    x, values = tensors.zeros(device, "f32", (1, 1, length // 8, 8)), np.empty(length, np.float32)
    copies = [tensors.zeros(device, "f32", x.shape) for _ in range(rounds)]
    programs = [device.compile([_native.op("PointwiseForward", x=x, y=copy)]) for copy in copies]
    for number, program in enumerate(programs):
        values[:] = number
        x.write(values)
        values[:] = -1
        program.run()
    assert [np.unique(copy.read()).tolist() for copy in copies] == [[number] for number in range(rounds)]


def test_copies_longer_than_a_slot(backend):
    values = np.arange(5_000_001, dtype=np.int32)
    tensor = tensors.zeros(backend.open(), "i32", (1, 1, 1, values.size))
    tensor.write(values)
    assert np.array_equal(tensor.read().ravel(), values)


def test_a_program_without_work_runs(backend):
    program = backend.open().compile([])
    program.run()
    assert program.profile(1) == []


def test_a_step_is_one_launch_with_its_weight_gradients_on_a_branch(controls):
    layers = [layer for _ in range(4) for layer in (md.Conv(8, 3), md.Arctan())]
    net = md.Network([*layers, md.Dense(4)], (10, 10, 3), device=emulator.backend(split=1))
    work = workload.prepare(net, 2)
    chain, calls = controls.emulator_longest_chain(), controls.emulator_calls()
    work.program.run(3)
    assert controls.emulator_calls() - calls == 3 * len(["cudaSetDevice", "cudaGraphLaunch"])
    kernels = [kernel for row, _ in work.program.profile(1) for kernel in row.split(", ")]
    assert chain == len(kernels) - sum(kernel.startswith("dx") for kernel in kernels)


def test_any_thread_finds_the_right_card():
    program, x, y = doubling(emulator.backend(index=1).open(), 8)
    for step in (lambda: x.write(np.ones(8, np.float32)), program.run):
        with ThreadPoolExecutor(1) as fresh:
            fresh.submit(step).result()
    emulator.backend(index=0).open()
    assert (y.read() == 2).all()


def test_a_forked_child_is_refused_and_the_parent_unharmed(backend):
    program, x, y = doubling(backend.open(), 8)
    x.write(np.ones(8, np.float32))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Forking with threads is the point.
        child = os.fork()
    if child == 0:
        status = 1
        try:
            for use in (program.run, y.read, backend.open):
                with pytest.raises(RuntimeError, match="forked from one that had started it"):
                    use()
            del program, x, y  # The emulator aborts if a destructor calls CUDA.
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    program.run()
    assert (y.read() == 2).all()


def test_the_tile_timings_cover_each_convolution():
    build = functools.partial(md.Network, [md.Conv(8, 3), md.Arctan(), md.Dense(4)], (5, 5, 3))
    lines = time_tiles.table(build, 2, emulator.backend(), repeats=1).splitlines()
    assert [line.split()[1] for line in lines[1:]] == ["forward", "forward", "dx", "dw", "dw"]
