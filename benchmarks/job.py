"""What a worker process is asked to time. It travels as JSON, and every side builds its network from it."""

import functools
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from minidnn import Network, Settings
from minidnn.nn.blueprint import Blueprint

type Side = Literal["minidnn", "pytorch", "openvino", "onnxruntime"]
type Task = Literal["step", "predict", "epoch", "command", "recipe", "start"]

PEERS: dict[Side, tuple[str, str]] = {  # Each one's name and package.
    "pytorch": ("PyTorch", "torch"),
    "openvino": ("OpenVINO", "openvino"),
    "onnxruntime": ("ONNX Runtime", "onnxruntime"),
}
CHECKED_SAMPLES = 4  # For the result that the sides must agree on.
QUIET_RATE = 1e-4  # At a real one, labels that are noise could send the weights to NaN.


@dataclass(frozen=True)
class Job:
    """The tasks:

    step     bare training steps on random data
    predict  class probabilities for one batch
    epoch    the steps of a call to `fit`, on random data
    command  the steps of an epoch of `minidnn train`, with its validation, on random data
    recipe   a whole run on the recipe's own data, from the next seed each time
    start    everything up to the end of the first step, after which the process exits
    """

    task: Task
    blueprint_fields: dict[str, Any]
    settings_fields: dict[str, Any]
    batch_size: int
    recipe: str = ""
    source: str = ""
    side: Side = "minidnn"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    compiled: bool = False
    device: str = "cpu"
    threads: int = 1
    hold_to_avx2: bool = False
    keep_memory: bool = True  # Whether PyTorch's allocator is told to.

    @property
    def blueprint(self) -> Blueprint:
        return Blueprint.from_fields(self.blueprint_fields)

    @property
    def settings(self) -> Settings:
        return Settings.from_fields({**self.settings_fields, "batch_size": self.batch_size})

    @property
    def variant(self) -> str:
        if self.side == "pytorch":
            return f"PyTorch {'compiled' if self.compiled else 'eager'} {self.precision}"
        return f"{PEERS[self.side][0] if self.side in PEERS else self.side} {self.precision}"

    def network(self, **changes: Any) -> Network:
        placement: dict[str, Any] = {"device": self.device, "precision": self.precision, "threads": self.threads}
        return Network(**(vars(self.blueprint) | placement | changes))

    def samples(self, count: int, dtype: type[Any] = np.float32) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """The same random inputs and labels on every side: bytes, or floats that need no normalisation."""
        rng, shape = np.random.default_rng(0), (count, *self.blueprint.input_shape)
        x = rng.integers(256, size=shape, dtype=np.uint8) if dtype == np.uint8 else rng.standard_normal(shape, dtype)
        return x, rng.integers(self.blueprint.graph().output.c, size=count)


@dataclass(frozen=True)
class Measurement:
    seconds: float  # Of one step, or of a recipe's whole run.
    accuracy: float | None = None


@dataclass(frozen=True)
class Runner:
    """A job that is built and warmed up. `run(steps)` times it."""

    run: Callable[[int], Measurement]
    keeps: list[object] = field(default_factory=list)  # What must live as long as it does.


def looping(step: Callable[[], object], wait: Callable[[], object] = lambda: None) -> Runner:
    """Times calls of `step`, after one to warm up. `wait` returns once a device has finished."""

    def run(steps: int) -> Measurement:
        wait()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        wait()
        return Measurement((time.perf_counter() - start) / steps)

    step()
    return Runner(run)


@functools.lru_cache(maxsize=1)
def exported(blueprint: Blueprint) -> bytes:
    """The network as an ONNX file."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        Network(**vars(blueprint), device="cpu").export(path)
        return path.read_bytes()


def logits_of(probabilities: NDArray[Any]) -> list[float]:
    """Those with a mean of 0 in each row. Random weights can give probabilities too even to tell two networks apart."""
    logits = np.log(np.maximum(probabilities, 1e-12), dtype=np.float64)
    return list((logits - logits.mean(1, keepdims=True)).ravel())
