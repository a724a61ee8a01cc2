"""The results, and their forms: JSON, a Markdown table, a chart, and the part of docs/speed.md that shows them."""

import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

AHEAD, BEHIND = "#2b6cb0", "#c05621"


@dataclass(frozen=True)
class Row:
    """`ratio` is the other's cost over ours, so more is always better. `detail` has what it was computed from."""

    work: str
    against: str
    ratio: float
    target: float | None
    ours: float | None = None
    theirs: float | None = None
    unit: Literal["seconds", "bytes"] = "seconds"
    panel: str = ""  # Where the chart shows it, if it does,
    network: str = ""  # and on which line.
    minor: bool = False  # One of many that the docs only sum up.
    detail: dict[str, Any] = field(default_factory=dict)

    def charted(self, panel: str, network: str) -> "Row":
        return replace(self, panel=panel, network=network)

    @property
    def verdict(self) -> str:
        return "" if self.target is None else f"{self.target:.3g}x, {'met' if self.ratio >= self.target else 'missed'}"

    @property
    def cells(self) -> list[str]:
        ratio = f"{self.ratio:.2f}x" if self.ratio >= 1 else f"**{self.ratio:.2f}x, behind**"
        return [self.work, self.against, self._figure(self.ours), self._figure(self.theirs), ratio]

    def _figure(self, value: float | None) -> str:
        if value is None:
            return ""
        if self.unit == "bytes":
            return f"{value / 1e6:,.0f} MB"
        return f"{value:.3g} s" if value >= 0.9995 else f"{value * 1e3:.3g} ms"


@dataclass
class Results:
    setup: dict[str, Any]
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Results":
        fields = json.loads(path.read_text())
        return cls(fields["setup"], [Row(**row) for row in fields["rows"]], fields["notes"])

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    def markdown(self) -> str:
        lines = [self._setup(), "", "| Work | Against | minidnn | The other | Ratio | Target |"]
        lines += ["|---|---|--:|--:|--:|---|", *(_line([*row.cells, row.verdict]) for row in self.rows)]
        return "\n".join([*lines, "", *(f"- {note}" for note in dict.fromkeys(self.notes))]).rstrip()

    def publish(self, docs: Path) -> None:
        """Draws speed.svg, and replaces what stands between the two marks in speed.md."""
        page = docs / "speed.md"
        parts = re.fullmatch(r"(.*<!-- results -->\n).*(<!-- end of results -->.*)", page.read_text(), re.DOTALL)
        if parts is None:
            raise OSError(f"{page} has no lines <!-- results --> and <!-- end of results --> to write between")
        lines = [self._setup(), "", "| Work | Against | minidnn | The other | Ratio |", "|---|---|--:|--:|--:|"]
        lines += [_line(row.cells) for row in self.rows if not row.minor]
        self.chart(docs / "speed.svg")
        page.write_text(parts[1] + "\n".join(lines) + "\n" + parts[2])

    def chart(self, path: Path) -> None:
        """Bars with a line for each network and a panel for each kind of work, in the format that the suffix names."""
        import matplotlib
        from matplotlib.figure import Figure

        rows = [row for row in self.rows if row.panel]
        if not rows:
            raise OSError("none of these results belongs in the chart; run the suite pretrained or train")
        panels = list(dict.fromkeys(row.panel for row in rows))
        networks = list(dict.fromkeys(row.network for row in rows))
        figure = Figure(figsize=(9, 1.4 + 0.32 * len(networks)), layout="constrained")
        grid = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
        for axes, panel in zip(grid, panels, strict=True):
            own = [row for row in rows if row.panel == panel]
            ratios, colours = [row.ratio for row in own], [AHEAD if row.ratio >= 1 else BEHIND for row in own]
            bars = axes.barh([networks.index(row.network) for row in own], ratios, height=0.65, color=colours)
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}  # The dashed line may pass behind.
            axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=3, bbox=backing)
            axes.axvline(1, color="0.25", linewidth=1, linestyle="--")
            axes.set_title(panel, parse_math=False)
            axes.tick_params(axis="y", length=0)
            axes.spines[["top", "right"]].set_visible(False)
        grid[0].set_yticks(range(len(networks)), networks, parse_math=False)
        grid[0].set(xlim=(0, 1.3 * max(1, *(row.ratio for row in rows))), ylim=(len(networks) - 0.5, -0.5))
        figure.supxlabel(
            f"Speed relative to the fastest peer (dashed), on {self.setup['Device']}", parse_math=False, size=10
        )
        # The same results give the same file, and text that stays text keeps it small.
        with matplotlib.rc_context({"svg.hashsalt": "minidnn", "svg.fonttype": "none"}):
            figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)

    def _setup(self) -> str:
        return "\n".join(f"- {key}: {value}" for key, value in self.setup.items())


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
