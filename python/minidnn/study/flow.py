"""The gradient report: what reaches each layer in one forward and backward pass, and where it vanishes or explodes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn.engine.model import Front, model_of
from minidnn.nn.activations import Activation
from minidnn.nn.layer import Layer
from minidnn.nn.residual import Residual
from minidnn.training.first_look import meet
from minidnn.training.probe import Probe, Stage, Trace, stages, sum_of_squares
from minidnn.util import specs
from minidnn.util.files import StrPath
from minidnn.util.text import aligned

if TYPE_CHECKING:
    from minidnn.util.figures import Figure

SLOW = 0.001  # The paper's bound on the slope of a slow unit.
FAR = 10  # A norm this many times smaller or larger than the last hidden layer's has vanished or exploded.
ALIKE = 0.98  # A similarity past which samples can hardly be told apart.
SCRAMBLED = 0.3  # A geometry under which their likeness is lost.
KEPT = 0.7  # A geometry over which they differ enough, about their common part.
DEEP = 20  # Hidden layers. Fewer learn to undo either.
COMPARED = 64  # The most samples whose activations are compared.
MOST = 0.5  # A larger share of dead units is worth a mention.


class LayerFlow(NamedTuple):
    """The figures of a convolution or dense layer.

    `mean`, `variance` and `norm` describe the gradient of a sample's own loss at the layer's output, so they do not
    depend on the batch size; `norm` is the root mean square over the samples. `weight_norm` is of the mean loss's
    gradient. `slow` is the share of values where |f′| < 0.001, and `dead` of units (or filters) that are always slow.

    `similarity` is the mean cosine between two samples' activations. `geometry` is the correlation of those
    cosines, taken about the mean sample, with the first layer's: at 0, nothing is left of which samples were alike.
    """

    name: str
    mean: float
    variance: float
    norm: float
    weight_norm: float
    activation_variance: float
    slow: float | None
    dead: float | None
    similarity: float | None
    geometry: float | None


@dataclass(frozen=True, repr=False)
class GradientFlow:
    layers: tuple[LayerFlow, ...]
    loss: float
    samples: int
    # For each layer, what the verdict multiplies its norm by: a normalisation after it divides that by its scale.
    scales: tuple[float, ...] = field(default=(), compare=False)
    is_trained: bool = False

    def __repr__(self) -> str:
        return "\n".join([*aligned(self.table(), left=1), self.verdict])

    def column(self, name: str) -> NDArray[np.float64]:
        """One figure of every layer, such as "norm". A layer with no activation has NaN for `slow` and `dead`."""
        specs.one_of(*LayerFlow._fields[1:])("the column", name)
        return np.array([getattr(layer, name) for layer in self.layers], np.float64)

    def table(self) -> list[tuple[str, ...]]:
        """A header, and the figures as text."""
        rows = [("layer", *(name.replace("_", " ") for name in LayerFlow._fields[1:]))]
        for layer in self.layers:
            shares = ("-" if share is None else f"{share:.1%}" for share in (layer.slow, layer.dead))
            cosines = ("-" if value is None else f"{value:.2f}" for value in (layer.similarity, layer.geometry))
            rows.append((layer.name, *(f"{figure:.2e}" for figure in layer[1:6]), *shares, *cosines))
        return rows

    @property
    def verdict(self) -> str:
        """A sentence on where gradients vanish or explode."""
        scaled = zip(self.layers, self.scales or [1.0] * len(self.layers), strict=True)
        layers = [layer._replace(norm=layer.norm * scale) for layer, scale in scaled]
        hidden = layers[:-1] or layers
        if overflowed := [layer for layer in hidden if not math.isfinite(layer.norm + layer.activation_variance)]:
            return f"Gradients explode: values overflow in {_named(overflowed)}."
        reached = [layer for layer in hidden if layer.norm]
        if not reached:
            return "Gradients vanish: none reaches any hidden layer."
        faults = _trends(reached)
        if unreached := [layer for layer in hidden if not layer.norm]:
            faults.append(f"no gradient reaches {_named(unreached)}")
        if not faults:
            norms = [layer.norm for layer in hidden]
            spread = _figure(max(norms) / min(norms))
            faults.append(f"gradients neither vanish nor explode: the hidden layers' norms span a factor of {spread}")
        if dying := [layer for layer in hidden if (layer.dead or 0) > MOST]:
            faults.append(f"most units are dead in {_named(dying)}")
        if not self.is_trained and len(hidden) >= DEEP:  # Training is meant to change which samples are alike.
            faults += _blurs(hidden)
        sentence = "; ".join(faults)
        return f"{sentence[0].upper()}{sentence[1:]}."

    def plot(self, path: StrPath | None = None) -> "Figure":
        """Each figure by layer; also saved, if a path is given."""
        return plot_flows({"": self}, path)


def gradient_flow(net: Front, x: ArrayLike, y: ArrayLike) -> GradientFlow:
    """Measure one pass over this batch, in fp32, without dropout and with the batch's own statistics.

    The network does not change. One that has not met data yet is measured as training would find it.
    """
    probe = Probe(model_of(net), x, y)
    layers = stages(probe.model.graph)
    if not layers:
        raise specs.SpecError("the network has no convolution or dense layer to report on")
    meet(probe.model, probe.samples, probe.targets)
    trace = probe.run()
    weights = trace.parameter_gradients()
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):  # An overflow is a finding.
        first = _cosines(_activations(layers[0], trace))[1]
        figures = tuple(_measure(stage, trace, weights[stage.layer.weight.name], first) for stage in layers)
        scales = tuple(_scale(stage, trace) for stage in layers)
    is_trained = probe.model.step > 0 or probe.model.card.source is not None
    return GradientFlow(figures, trace.loss, trace.rows, scales, is_trained)


def plot_flows(flows: Mapping[str, GradientFlow], path: StrPath | None = None) -> "Figure":
    """Several reports side by side, by their labels."""
    from minidnn.study import plots  # Matplotlib is slow to import.
    from minidnn.util import figures

    figure = plots.gradient_flows(flows)
    if path is not None:
        figures.save(figure, path)
    return figure


def with_activation(layers: Iterable[Layer], activation: Activation) -> list[Layer]:
    """The same layers with every activation replaced, inside blocks too."""

    def changed(layer: Layer) -> Layer:
        if isinstance(layer, Residual):
            shortcut = layer.shortcut and with_activation(layer.shortcut, activation)
            return replace(layer, layers=with_activation(layer.layers, activation), shortcut=shortcut)
        return activation if isinstance(layer, Activation) else layer

    return [changed(layer) for layer in layers]


def _measure(stage: Stage, trace: Trace, weight_gradient: NDArray[np.float32], first: NDArray[Any]) -> LayerFlow:
    mean, variance = _moments(trace.gradient(stage.name))
    mean, variance = mean * trace.rows, variance * trace.rows**2  # From the mean loss to each sample's own.
    norm = math.sqrt((variance + mean * mean) * stage.layer.y.size)
    weight_norm = math.sqrt(sum_of_squares(weight_gradient.reshape(1, -1))[0])
    output, slow, dead = _activations(stage, trace), None, None
    if stage.activation and stage.function:
        slope = stage.function(trace.input(stage.activation.label))[1]
        is_slow = (np.abs(slope) < SLOW).reshape(-1, slope.shape[-1])
        slow, dead = np.count_nonzero(is_slow) / is_slow.size, float(is_slow.all(axis=0).mean())
    cosines, centred = _cosines(output)
    similarity = float(cosines.mean()) if len(cosines) else None
    geometry = None if len(cosines) < 2 else float(np.nan_to_num(np.corrcoef(centred, first)[0, 1]))
    return LayerFlow(
        stage.name, mean, variance, norm, weight_norm, _moments(output)[1], slow, dead, similarity, geometry
    )


def _activations(stage: Stage, trace: Trace) -> NDArray[np.float32]:
    return trace.output(stage.activation.label if stage.activation else stage.name)


def _scale(stage: Stage, trace: Trace) -> float:
    """A layer whose output is normalised computes the same at any scale, so its norm is judged at a scale of 1."""
    return math.sqrt(_moments(trace.output(stage.name))[1]) if stage.is_normalized else 1.0


def _cosines(values: NDArray[np.float32]) -> list[NDArray[np.float64]]:
    """For each pair of samples: as they are, and about their mean."""
    rows = values[:COMPARED].reshape(min(len(values), COMPARED), -1).astype(np.float64)
    products = np.einsum("ik,jk->ij", rows, rows)
    means, pairs = products.mean(axis=0), np.triu_indices(len(rows), 1)
    both = products, products - means - means[:, None] + means.mean()
    return [np.nan_to_num(each / np.sqrt(np.outer(each.diagonal(), each.diagonal())), nan=1.0)[pairs] for each in both]


def _blurs(layers: Sequence[LayerFlow]) -> list[str]:
    """What level norms can hide: samples that have all become alike, or whose likeness has been scrambled."""
    first, last = layers[0], layers[-1]
    if last.similarity is None or last.geometry is None or first.similarity is None:
        return []
    if last.similarity > ALIKE > first.similarity and last.geometry < KEPT:
        since = next(layer for layer in layers if (layer.similarity or 0) > ALIKE)
        return [f"different inputs look alike from {since.name} on: their similarity ends at {last.similarity:.3f}"]
    if last.geometry < SCRAMBLED:
        since = next(layer for layer in layers if (layer.geometry or 0) < SCRAMBLED)
        return [f"inputs are scrambled from {since.name} on: their geometry ends at {last.geometry:.2f}"]
    return []


def _moments(values: NDArray[Any]) -> tuple[float, float]:
    """The mean and the variance, summed in float64 without a copy in it."""
    mean = float(values.mean(dtype=np.float64))
    return mean, max(float(sum_of_squares(values.reshape(1, -1))[0]) / values.size - mean * mean, 0.0)


def _trends(layers: Sequence[LayerFlow]) -> list[str]:
    last, found = layers[-1], []
    for verb, sign in (("vanish", -1), ("explode", 1)):
        factors = {layer: (layer.norm / last.norm) ** sign for layer in layers}
        if far := [layer for layer in layers if factors[layer] > FAR]:
            worst = max(far, key=factors.__getitem__)
            size = f"{_figure(factors[worst])} times {'smaller' if sign < 0 else 'larger'}"
            found.append(f"gradients {verb} in {_named(far)}: the norm at {worst.name} is {size} than at {last.name}")
    return found


def _named(layers: Sequence[LayerFlow]) -> str:
    *others, last = (layer.name for layer in layers)
    if len(others) > 2:
        return f"{len(layers)} layers from {others[0]} to {last}"
    return f"{', '.join(others)} and {last}" if others else last


def _figure(factor: float) -> str:
    return f"{factor:,.0f}" if 10 <= factor < 1e6 else f"{factor:.2g}"
