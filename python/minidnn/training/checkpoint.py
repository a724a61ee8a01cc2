"""The part of a model file that lets a training run go on: optimiser state, history and the place in the epoch."""

import json
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.engine.model import Model
from minidnn.engine.samples import Samples
from minidnn.errors import InputError
from minidnn.formats import modelfile
from minidnn.plan.values import Variable
from minidnn.training.history import Epoch, History
from minidnn.training.schedules import Trend
from minidnn.training.settings import Settings
from minidnn.util import specs
from minidnn.util.files import StrPath

# While a run is saved, its average stands in the model's place and the "average" buffer holds the live weights.
_GROUPS = {"average": "live"}


@dataclass
class Position:
    """How far a run has come. `step`, `totals` (of losses and right answers) and `seconds` are of the open epoch."""

    history: History = field(default_factory=History)
    step: int = 0
    totals: NDArray[np.float64] = field(default_factory=lambda: np.zeros(2))
    seconds: float = 0.0
    trend: Trend = field(default_factory=Trend)
    stopped: bool = False
    _lowest: Epoch | None = None  # By training loss.

    def next_epoch(self, finished: Epoch, trend: Trend) -> None:
        self.history.append(finished)
        self.step, self.totals, self.seconds, self.trend = 0, np.zeros(2), 0.0, trend
        if self._lowest is None or finished.loss < self._lowest.loss:
            self._lowest = finished

    def epochs_without_gain(self) -> int:
        """Since the best validation or, with none, since the lowest training loss."""
        best = self._lowest if self.history[-1].val_loss is None else self.history.best
        return len(self.history) - (best.number if best else 0)

    def to_data(self) -> dict[str, Any]:
        factor, lowest, stalled = self.trend
        return {
            "history": [vars(epoch) for epoch in self.history],
            "step": self.step,
            "totals": self.totals.tolist(),
            "seconds": self.seconds,
            "trend": {"factor": factor, "lowest": lowest if math.isfinite(lowest) else None, "stalled": stalled},
            "stopped": self.stopped,
        }

    @classmethod
    def from_data(cls, data: Any, epoch_steps: int) -> "Position":
        trend = data["trend"]
        lowest = math.inf if trend["lowest"] is None else float(trend["lowest"])
        position = cls(trend=Trend(float(trend["factor"]), lowest, int(trend["stalled"])))
        for number, row in enumerate(data["history"], 1):
            figures: dict[str, Any] = {key: float(row[key]) for key in ("loss", "lr", "seconds")}
            for key in ("accuracy", "val_loss", "val_accuracy", "val_balanced_accuracy"):
                figures[key] = None if row.get(key) is None else float(row[key])
            position.next_epoch(Epoch(number, **figures, best=bool(row["best"])), position.trend)
        position.step = specs.whole(0, epoch_steps)("step", data["step"])
        position.totals = np.array(data["totals"], np.float64).reshape(2)
        position.seconds, position.stopped = float(data["seconds"]), specs.flag("stopped", data["stopped"])
        return position


def data_identity(samples: Samples, targets: NDArray[Any]) -> list[int]:
    """The count, and two checksums that no change of the arrays' types alters: of the targets with a few of the
    inputs, which is all that format 1 has, and of all the inputs.
    """
    labels = targets.astype(np.float32) if targets.dtype.kind == "f" else targets
    few = samples.read(np.unique(np.linspace(0, samples.count - 1, 32).astype(np.int64)))
    whole = 0
    for _, piece in samples.pieces():
        whole = zlib.crc32(_narrowest(piece).data, whole)
    return [samples.count, zlib.crc32(np.ascontiguousarray(few, np.float32).data, zlib.crc32(labels.data)), whole]


def _narrowest(array: NDArray[Any]) -> NDArray[Any]:
    """The same values in the first of these types that holds them."""
    for dtype in (np.uint8, np.float32):
        with np.errstate(invalid="ignore"):
            narrow = np.ascontiguousarray(array, dtype)
        if array.dtype == dtype or (narrow == array).all():
            return narrow
    return np.ascontiguousarray(array, np.float64)


def save(
    path: StrPath, model: Model, identity: dict[str, Any], position: Position, spaces: Sequence[str], extra: Any
) -> None:
    file = modelfile.describe(model)
    file.header["training"] = {**identity, **position.to_data(), "updates": model.updates, "extra": extra}
    for space in spaces:
        file.add(_GROUPS.get(space, space), model.store.read(_trained(model), space))
    modelfile.write(path, file)


def restore(path: StrPath, model: Model, identity: dict[str, Any], spaces: Sequence[str], epoch_steps: int) -> Position:
    """Puts the model as it was when saved. If the file is not for this run, nothing changes."""
    file = modelfile.read(path)
    if "training" not in file.header:
        raise InputError(f"{path}: it holds a model but no training state; resume from the run's last.safetensors")
    with modelfile.blaming(path):
        saved = file.header["training"]
        # Through the specs, which fill in any key that is newer than the file.
        theirs = {**file.blueprint.to_fields(), **Settings.from_fields(saved["settings"]).to_fields()}
        theirs["data"] = saved["data"]
    known = 2 if file.header["format"] == 1 else None
    ours = {**model.blueprint.to_fields(), **identity["settings"], "data": [each[:known] for each in identity["data"]]}
    for key, value in ours.items():
        if json.dumps(theirs[key]) != json.dumps(value):
            change = "" if key in ("data", "layers") else f" ({theirs[key]} then, {value} now)"
            raise InputError(f"{path}: cannot resume, because the run's {key} changed{change}")

    with modelfile.blaming(path):
        position = Position.from_data(saved, epoch_steps)
        updates, state = specs.whole(0, 2**62)("updates", saved["updates"]), {}
        for space in spaces:
            group = file.group(_GROUPS.get(space, space))
            state[space] = model.check_variables({variable.name: group[variable.name] for variable in _trained(model)})
        file.apply(model)
    for space, arrays in state.items():
        model.store.write(arrays, space)
    model.updates = updates
    return position


def _trained(model: Model) -> list[Variable]:
    return [variable for variable in model.graph.variables.values() if variable not in model.layout.frozen]
