"""The part of a model file that lets a training run go on: optimiser state, history and the place in the epoch."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from minidnn.errors import InputError
from minidnn.formats import modelfile
from minidnn.plan.graph import Variable
from minidnn.training.history import Epoch, History
from minidnn.training.schedules import Trend
from minidnn.util import specs
from minidnn.util.files import StrPath

if TYPE_CHECKING:
    from minidnn.network import Network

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
            for key in ("accuracy", "val_loss", "val_accuracy"):
                figures[key] = None if row[key] is None else float(row[key])
            position.next_epoch(Epoch(number, **figures, best=bool(row["best"])), position.trend)
        position.step = specs.whole(0, epoch_steps)("step", data["step"])
        position.totals = np.array(data["totals"], np.float64).reshape(2)
        position.seconds, position.stopped = float(data["seconds"]), specs.flag("stopped", data["stopped"])
        return position


def save(
    path: StrPath, net: "Network", identity: dict[str, Any], position: Position, spaces: Sequence[str], extra: Any
) -> None:
    file = modelfile.describe(net)
    file.header["training"] = {**identity, **position.to_data(), "updates": net.engine.updates, "extra": extra}
    for space in spaces:
        file.add(_GROUPS.get(space, space), net.engine.store.read(_trained(net), space))
    modelfile.write(path, file)


def restore(
    path: StrPath, net: "Network", identity: dict[str, Any], spaces: Sequence[str], epoch_steps: int
) -> Position:
    """Puts the network as it was when saved. If the file is not for this run, nothing changes."""
    file = modelfile.read(path)
    if "training" not in file.header:
        raise InputError(f"{path}: it holds a model but no training state; resume from the run's last.safetensors")
    with modelfile.blaming(path):
        saved = file.header["training"]
        theirs = {**file.header["network"], **saved["settings"], "data": saved["data"]}
    ours = json.loads(json.dumps({**modelfile.network_fields(net), **identity["settings"], "data": identity["data"]}))
    for key, value in ours.items():
        if theirs.get(key) != value:
            change = "" if key in ("data", "layers") else f" ({theirs.get(key)} then, {value} now)"
            raise InputError(f"{path}: cannot resume, because the run's {key} changed{change}")

    with modelfile.blaming(path):
        position = Position.from_data(saved, epoch_steps)
        updates = specs.whole(0, 2**62)("updates", saved["updates"])
        values = {"parameters": net.check_variables({name: file.tensors[name] for name in net.graph.variables})}
        for space in spaces:
            group = file.group(_GROUPS.get(space, space))
            values[space] = net.check_variables({variable.name: group[variable.name] for variable in _trained(net)})
        modelfile.apply(file, net)
    for space, arrays in values.items():
        net.engine.store.write(arrays, space)
    net.engine.updates = updates
    return position


def _trained(net: "Network") -> list[Variable]:
    return [variable for variable in net.graph.variables.values() if variable not in net.engine.layout.frozen]
