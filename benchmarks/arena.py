"""The method: each side in its own process, with the same threads, timed in turns so that drift hits all alike."""

import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from benchmarks.job import PEERS, Job, Measurement

ROOT = Path(__file__).parent.parent
KEEP_MEMORY = "glibc.malloc.trim_threshold=17179869184:glibc.malloc.mmap_max=0:glibc.malloc.hugetlb=1"
AVX2 = {
    "MINIDNN_ISA": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}

# Of the largest value. Logits worked back from fp32 probabilities have an error of their own, which the floor allows.
TOLERANCE, TOLERANCE_FLOOR = 1e-3, 1e-5
HOPELESS = 3.0  # A bf16 variant of the peer that is this much slower in a probe goes no further,
BEATEN = 1.25  # and any that is this much slower in its probe and its turns so far takes no more.
SETTLE_SECONDS = 0.04  # For the last side's threads to stop spinning.


class WorkerError(RuntimeError):
    @property
    def gist(self) -> str:
        """The exception's own line in a worker's traceback."""
        lines = str(self).strip().splitlines()
        return next(
            (line for line in reversed(lines) if re.match(r"[\w.]+(Error|Exception|Failed)\b", line)), lines[-1]
        )


class PeerCrash(WorkerError):
    """A peer's process died. minidnn's own crashes are plain errors, so that no suite can pass over one."""


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _environment(job: Job) -> dict[str, str]:
    environment = {**os.environ, **dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(job.threads))}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    cache = ROOT / "build" / ("inductor-avx2" if job.hold_to_avx2 else "inductor")
    environment.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache))
    environment.pop("GLIBC_TUNABLES", None)
    if job.side == "pytorch" and job.keep_memory:
        environment["GLIBC_TUNABLES"] = KEEP_MEMORY
    return environment | (AVX2 if job.hold_to_avx2 else {})


def _command(job: Job) -> list[str]:
    return [sys.executable, "-m", "benchmarks.worker", job.side]


def once(job: Job, steps: int, launcher: Sequence[str] = ()) -> dict[str, float]:
    """Run a job in a fresh process. Gives its `wall` time and, if it got that far, `seconds` a step and `bytes`."""
    command = [*launcher, *_command(job), json.dumps(asdict(job)), str(steps)]
    with tempfile.TemporaryDirectory() as folder:  # For a run folder to go in.
        start = time.perf_counter()
        done = subprocess.run(command, env=_environment(job), cwd=folder, capture_output=True, text=True, check=False)
        wall = time.perf_counter() - start
    if done.returncode:
        raise WorkerError(f"{job.variant} failed:\n{done.stderr}")
    return {"wall": wall, **json.loads(done.stdout or "{}")}


class Worker:
    def __init__(self, job: Job) -> None:
        self.side, pipe = job.side, subprocess.PIPE
        self.process = subprocess.Popen(_command(job), env=_environment(job), stdin=pipe, stdout=pipe, text=True)

    def ask(self, request: str, argument: Any = None) -> Any:
        assert self.process.stdin and self.process.stdout
        if self.process.poll() is None:
            print(json.dumps([request, argument]), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            kind = WorkerError if self.side == "minidnn" else PeerCrash
            raise kind(f"the {self.side} worker ended with status {self.process.wait()}")
        reply = json.loads(line)
        if "error" in reply:
            raise WorkerError(reply["error"])
        return reply["value"]


@dataclass(eq=False)
class Entry:
    """A job that is loaded in its worker, and its measurements so far."""

    job: Job
    worker: Worker
    place: int
    probe: float = math.nan
    measurements: list[Measurement] = field(default_factory=list)

    def run(self, steps: int) -> Measurement:
        time.sleep(SETTLE_SECONDS)
        return Measurement(**self.worker.ask("run", [self.place, steps]))

    def take_probe(self) -> None:
        self.probe = self.run(1).seconds
        if self.probe < 0.02:  # One step is too short to tell.
            self.probe = self.run(max(2, int(0.04 / self.probe))).seconds

    @property
    def seconds(self) -> list[float]:
        return [measurement.seconds for measurement in self.measurements]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


class Arena:
    """Keeps its workers from one contest to the next. Whatever it leaves out, it explains in `notes`.

    Arenas that share a card share the lock `searching`, since cuDNN chooses its kernels by timing them.
    """

    def __init__(self, notes: list[str], searching: AbstractContextManager[object] | None = None) -> None:
        self.notes, self._searching = notes, searching or nullcontext()
        self.compiling = True  # Whether PyTorch also tries torch.compile.
        self._agreed: set[str] = set()
        self._workers: dict[tuple[object, ...], Worker] = {}
        self._emulated_bf16: dict[Worker, float] = {}

    def close(self) -> None:
        for worker in self._workers.values():
            worker.process.kill()
            worker.process.communicate()
        self._workers.clear()

    @contextmanager
    def contest(self) -> Iterator[None]:
        """Entries last until the end of this."""
        try:
            yield
        except BaseException:
            self.close()  # A worker may be dead, or still busy.
            raise
        for worker in self._workers.values():
            worker.ask("clear")

    def has_bf16(self, job: Job) -> bool:
        """Whether the job's side finds bf16 arithmetic on its device."""
        return bool(self._worker(replace(job, keep_memory=True)).ask("has_bf16", asdict(job)))

    def enter(self, job: Job) -> Entry:
        worker = self._worker(job)
        entry = Entry(job, worker, worker.ask("load", asdict(job)))
        if job.task in ("step", "predict"):
            entry.take_probe()
        return entry

    def peers(
        self, work: str, job: Job, precisions: Sequence[Literal["fp32", "bf16"]], at_least: float = 0
    ) -> list[Entry]:
        """The peer's variants that could be its fastest. None is compiled if one takes under `at_least` seconds."""
        say(work)
        eager = [replace(job, side="pytorch", precision=precision) for precision in precisions]
        others = self._inference_engines(job) if job.task == "predict" and job.device == "cpu" else []
        self._check_results(job, [replace(peer, precision="fp32") for peer in eager + others])
        with self._searching:
            entries = [self.enter(variant) for variant in eager if len(eager) == 1 or not self._is_hopeless(variant)]
        best = min(entry.probe for entry in entries)
        # An fp32 variant has a row of its own however slow it is.
        for entry in [e for e in entries if e.job.precision == "bf16" and e.probe > HOPELESS * best]:
            self.note(f"{work}: {entry.job.variant} took {entry.probe / best:.1f}x as long in a probe, and is left out")
            entries.remove(entry)
        for entry in entries[:] if self.compiling and not best < at_least else ():
            compiled = replace(entry.job, compiled=True)
            try:
                entries.append(self.enter(compiled))
            except PeerCrash:  # The eager entries went with it.
                raise
            except WorkerError as error:
                self.note(f"{work}: {compiled.variant} failed, and is left out: {error.gist}")
                say(str(error))
        return entries + [self.enter(variant) for variant in others]

    def race(
        self,
        entries: Sequence[Entry],
        rounds: int,
        seconds: float,
        steps: int | None = None,
        by_precision: bool = False,
    ) -> None:
        """Each turn lasts about `seconds`, unless `steps` says how many to take.

        A beaten peer drops out. With `by_precision`, only one of its own precision can beat it.
        """
        racing = list(entries)
        for number in range(rounds):
            for entry in racing if number % 2 else reversed(racing):
                entry.measurements.append(entry.run(steps or max(1, round(seconds / entry.probe))))
            racing = [entry for entry in racing if not self._is_beaten(entry, racing, by_precision)]

    def _worker(self, job: Job) -> Worker:
        key = job.side, job.threads, job.hold_to_avx2, job.keep_memory
        if key not in self._workers:
            self._workers[key] = Worker(job)
        return self._workers[key]

    def _inference_engines(self, job: Job) -> list[Job]:
        jobs = []
        for side in ("openvino", "onnxruntime"):
            name, package = PEERS[side]
            if not find_spec(package):
                raise WorkerError(f"predictions are compared with {name} too; run: pip install {package}")
            jobs.append(replace(job, side=side, precision="fp32"))
        return jobs + [replace(jobs[0], precision="bf16")] * self.has_bf16(jobs[0])

    def _check_results(self, job: Job, peers: Sequence[Job]) -> None:
        """A network is checked once for each task, whatever the batch."""
        key = json.dumps([job.task, job.blueprint_fields, job.hold_to_avx2])
        if key not in self._agreed:
            ours = self._worker(job).ask("result", asdict(job))
            for peer in {peer.side: peer for peer in peers}.values():
                require_agreement(ours, self._worker(peer).ask("result", asdict(peer)), peer.variant)
            self._agreed.add(key)

    def _is_hopeless(self, job: Job) -> bool:
        """Without bf16 hardware one step can take minutes, so a worker tries it once, on a very small batch."""
        if job.precision != "bf16" or self.has_bf16(job):
            return False
        worker = self._worker(job)
        if worker not in self._emulated_bf16:
            small = replace(job, task="step", batch_size=4)
            slowdown = self.enter(small).probe / self.enter(replace(small, precision="fp32")).probe
            self._emulated_bf16[worker] = slowdown
            if slowdown > BEATEN:
                held = " held to AVX2" * job.hold_to_avx2
                self.note(f"PyTorch{held} emulates bf16, and a probe took {slowdown:.1f}x as long; it is left out")
        return self._emulated_bf16[worker] > BEATEN

    def note(self, text: str) -> None:
        self.notes.append(text)
        say(f"  {text}")

    @staticmethod
    def _is_beaten(entry: Entry, entries: Sequence[Entry], by_precision: bool) -> bool:
        rivals = [e for e in entries if e.job.side != "minidnn"]
        rivals = [e for e in rivals if e.job.precision == entry.job.precision or not by_precision]
        # A probe that was never taken is NaN, which min passes over unless it comes first.
        return entry in rivals and min(*entry.seconds, entry.probe) > BEATEN * min(rival.median for rival in rivals)


def require_agreement(ours: Sequence[float], theirs: Sequence[float], peer: str) -> None:
    allowed = TOLERANCE * max(map(abs, ours)) + TOLERANCE_FLOOR
    for our, their in zip(ours, theirs, strict=True):
        if not abs(our - their) <= allowed:
            raise WorkerError(f"the sides compute different networks: minidnn gives {our}, and {peer} gives {their}")
