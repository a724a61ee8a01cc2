"""Accuracy against depth for plain networks under each initialisation, with a residual network for scale."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

import minidnn as md
from experiments.lab import Lab, first, panels, start
from experiments.training import EQUALIZED, HE, XAVIER, Method
from minidnn.data import Split

CALIBRATED = Method("arctan, calibrated", md.Arctan(), md.Calibrated())
ORTHOGONAL = Method("arctan, orthogonal", md.Arctan(), md.Orthogonal())
RESIDUAL = Method("ReLU, residual", md.ReLU(), md.He())
METHODS = (XAVIER, HE, EQUALIZED, CALIBRATED, ORTHOGONAL, RESIDUAL)

RATE, BATCH = 0.003, 32
INNER_RATES = (1, 10, 100)  # Over the depth. The best on the validation data is reported.


@dataclass(frozen=True)
class Family:
    name: str
    stem: md.Layer
    hidden: md.Layer
    depths: tuple[int, ...]
    samples: int

    def layers(self, method: Method, depth: int) -> list[md.Layer]:
        """That many weighted layers. A residual branch starts switched off."""
        act = method.activation
        if method is RESIDUAL:
            block = md.Residual([self.hidden, md.BatchNorm(), act, self.hidden, md.BatchNorm(scale=0)])
            return [self.stem, act, *[block] * (depth // 2 - 1), md.Dense(10)]
        return [self.stem, act, *[self.hidden, act] * (depth - 2), md.Dense(10)]


def accuracy(lab: Lab, family: Family, method: Method, depth: int, splits: Sequence[Split]) -> float:
    """On the test images, after one epoch at the best inner rate. A run that diverges scores as guessing does."""
    train, validation, test = splits
    scores = [(0.0, 0.1)]
    for inner in INNER_RATES[: lab.size(1, None)]:
        net = lab.network(family.layers(method, depth), (28, 28, 1), init=method.init)
        optimizer, rate = md.AdamW(RATE, weight_decay=0), min(1, inner / depth)
        try:
            net.fit(train, batch_size=BATCH, optimizer=optimizer, schedule=md.Cosine(), inner_rate=rate, progress=False)
        except md.MinidnnError:
            continue
        scores.append((net.evaluate(validation).accuracy or 0, net.evaluate(test).accuracy or 0))
    return max(scores)[1]


def main(arguments: Sequence[str] | None = None) -> None:
    lab, mnist = start(__doc__, arguments), md.data.load("mnist")
    families = (
        Family("dense", md.Dense(32), md.Dense(32), lab.size((4, 8), (10, 30, 100, 300, 1000)), lab.size(64, 12_800)),
        Family(
            "convolutional",
            md.Conv(16, 7, 7),
            md.Conv(16, 3, padding=1),
            lab.size((4,), (10, 30, 100, 300)),
            lab.size(64, 6400),
        ),
    )
    figure, row = panels(*(family.name for family in families), xlabel="weighted layers")
    rows = []
    for family, axes in zip(families, row, strict=True):
        held_out = lab.size(32, 1000)
        splits = first(mnist.train, family.samples), first(mnist.validation, held_out), first(mnist.test, held_out)
        for method in METHODS:
            key = (family, method, RATE, BATCH, INNER_RATES)
            runs = (partial(accuracy, lab, family, method, depth, splits) for depth in family.depths)
            percent = 100 * np.array(
                [lab.remember((key, depth), run) for depth, run in zip(family.depths, runs, strict=True)]
            )
            cells = [f"{value:.1f}" for value in percent]
            rows.append((family.name, method.name, *cells, *[""] * (len(families[0].depths) - len(cells))))
            axes.plot(family.depths, percent, ".--" if method is RESIDUAL else ".-", label=method.name)
        axes.set(xscale="log", ylim=(0, 100), ylabel="test accuracy, %")
        axes.set_xticks(family.depths, map(str, family.depths))
    lab.table("plain_depth", ("layers", "method", *families[0].depths), rows)
    figure.legend(handles=row[0].lines, loc="outside right center", fontsize="small")
    figure.set_figwidth(10.4)
    lab.plot("plain_depth", figure)


if __name__ == "__main__":
    main()
