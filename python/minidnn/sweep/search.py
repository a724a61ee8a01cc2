"""Runs a sweep. Each trial is a run folder with its config written in advance, so to start one is to resume it."""

import json
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import cast

from minidnn import parallel, runs
from minidnn.config import Config
from minidnn.data import Dataset
from minidnn.errors import DivergenceError, InputError, MinidnnError, OutOfMemoryError
from minidnn.runs import RunFolder, splits
from minidnn.runs.run import RESUME_KEYS
from minidnn.sweep.grid import Grid
from minidnn.sweep.ranking import FIGURES, Ranking, Trial, label
from minidnn.util.files import StrPath, write_atomically
from minidnn.util.text import printable, to_csv

PLAN, FAILURE = "sweep.json", "failure.txt"
SETTINGS, TRIALS, BEST = "results.csv", "trials.csv", "best.yaml"
PLOT, CURVES = "sweep.png", "curves.png"


@dataclass(frozen=True)
class _Plan:
    """By trial's name: the values of each, and the data's fingerprint for the first trial that reads each data set."""

    trials: dict[str, dict[str, str]]
    data: dict[str, str]


def run(config: StrPath, arguments: Sequence[str], *, progress: bool = True) -> Ranking:
    """Train every combination of the values in `key=a,b,c`, into `out` or a new folder under runs/."""
    world, grid = parallel.world(), Grid(arguments)
    with ExitStack() as held, world.together():
        begun = _begin(config, grid, held, progress) if world.is_root else None
        return _search(*cast(tuple[Path, _Plan], world.broadcast(begun)), (), progress)


def resume(path: StrPath, overrides: Sequence[str] = (), *, progress: bool = True) -> Ranking:
    """Finish a stopped sweep. A trial that was cut short goes on from its last checkpoint."""
    world, folder = parallel.world(), Path(path)
    plan = _read_plan(folder)
    if changed := [assignment for assignment in overrides if assignment.partition("=")[0] not in RESUME_KEYS]:
        raise InputError(f"override {changed[0]!r}: a resumed sweep can change only {', '.join(RESUME_KEYS)}")
    with ExitStack() as held, world.together():
        if world.is_root:
            held.enter_context(RunFolder(folder).locked())
            for name, fingerprint in plan.data.items():
                config = Config.load(RunFolder(folder / name).config, overrides)
                # A sweep of format 1 split its data the old way.
                if (
                    splits.drawn(config, config.start_model(), progress).fingerprint != fingerprint
                    and config.dataset(progress, format_1=True).fingerprint != fingerprint
                ):
                    raise InputError(f"{config.source}: this is not the data that {folder} began with; put that back")
        return _search(folder, plan, overrides, progress)


def _begin(source: StrPath, grid: Grid, held: ExitStack, progress: bool) -> tuple[Path, _Plan]:
    """Check every trial's config and data, and only then write the folder."""
    points = grid.points()
    trials = {f"trial-{number:0{len(str(len(points)))}}": point for number, point in enumerate(points, 1)}
    configs = {name: Config.load(source, grid.overrides(point)) for name, point in trials.items()}
    first = next(iter(configs.values()))
    if first.out and (first.out / PLAN).exists():
        raise InputError(f"{first.out} already holds a sweep; choose another 'out', or continue it with --resume")
    plan = _Plan(trials, _check(configs, progress))

    folder = RunFolder(first.out) if first.out else RunFolder.numbered(f"{first.path.stem}-sweep")
    folder.check_unused()
    folder.path.mkdir(parents=True, exist_ok=True)
    held.enter_context(folder.locked())
    folder.check_unused()
    for name, config in configs.items():
        (folder.path / name).mkdir()
        write_atomically(RunFolder(folder.path / name).config, config.to_yaml().encode())
    write_atomically(folder.path / PLAN, json.dumps(asdict(plan), indent=2).encode())
    return folder.path, plan


def _check(configs: dict[str, Config], progress: bool) -> dict[str, str]:
    """Build each distinct network on each distinct data set. Returns the plan's fingerprints."""
    datasets: dict[object, Dataset] = {}
    fingerprints, built = {}, set()
    for name, config in configs.items():
        values = config.values
        if (source := (values.data, config.task, config.start)) not in datasets:
            datasets[source] = splits.drawn(config, config.start_model(), progress)
            fingerprints[name] = datasets[source].fingerprint
        if datasets[source].validation is None:
            advice = "a sweep ranks by validation, and there is no validation split; add data.validation=0.1"
            raise config.document.error(("data", "validation"), advice)
        config.settings(datasets[source].classes)
        if (network := repr((source, values.input, values.layers, values.start, config.init().kind))) not in built:
            built.add(network)
            with suppress(OutOfMemoryError):  # That is the trial's own result.
                config.network_for(datasets[source])
    return fingerprints


def _read_plan(folder: Path) -> _Plan:
    if not (folder / PLAN).is_file():
        raise InputError(f"{folder}: not a sweep's folder, since it has no {PLAN}")
    with _blaming(folder / PLAN):
        plan = _Plan(**json.loads((folder / PLAN).read_bytes()))
        trials = {name: dict(values) for name, values in plan.trials.items()}
        if not trials or not all(name.removeprefix("trial-").isdigit() for name in [*trials, *plan.data.keys()]):
            raise ValueError("it does not list trials")
    return _Plan(trials, plan.data)


def _search(folder: Path, plan: _Plan, overrides: Sequence[str], progress: bool) -> Ranking:
    world = parallel.world()

    def say(line: str) -> None:
        if progress:
            print(printable(line), file=sys.stderr, flush=True)

    found = {name: _outcome(folder / name, values) for name, values in plan.trials.items()} if world.is_root else {}
    found = world.broadcast(found)
    pending, finished = [name for name, trial in found.items() if trial is None], {}
    if world.is_root:
        say(f"sweep: {len(pending)} of {len(found)} trials to run, in {folder}")
    try:
        for name in pending[world.rank :: world.size]:
            values = plan.trials[name]
            with parallel.alone():
                finished[name] = trial = _train(folder / name, values, overrides, progress and world.size == 1)
            score = (
                f"accuracy {trial.val_accuracy:.2%}"
                if trial.val_accuracy is not None
                else f"loss {trial.val_loss or 0:.4g}"
            )
            say(f"{name} of {len(found)}, {label(values)}: {trial.failure or f'validation {score}'}")
    except KeyboardInterrupt:
        say(f"continue the whole sweep with: minidnn sweep --resume {shlex.quote(str(folder))}")
        raise
    for share in world.gather(finished):
        found |= share
    ranking = Ranking(folder, filter(None, found.values()))
    if world.is_root:
        _report(ranking)
    world.barrier()
    if all(trial.failure for trial in ranking.trials):
        raise MinidnnError(f"every trial in {folder} failed; the first: {ranking.trials[0].failure}")
    return ranking


def _train(folder: Path, values: dict[str, str], overrides: Sequence[str], progress: bool) -> Trial:
    try:
        runs.resume(folder, overrides, progress=progress)
    except (DivergenceError, OutOfMemoryError) as error:
        write_atomically(folder / FAILURE, f"{error}\n".encode())
    return cast(Trial, _outcome(folder, values))


def _outcome(folder: Path, values: dict[str, str]) -> Trial | None:
    """None if the trial has yet to end."""
    if (file := RunFolder(folder).result).exists():
        with _blaming(file):
            result = json.loads(file.read_bytes())
            result = {"val_balanced_accuracy": None, "balanced": False} | result  # Format 1 has neither.
            figures = {name: None if result[name] is None else float(result[name]) for name in FIGURES}
        return Trial(folder, values, **figures, failure=None, balanced=bool(result["balanced"]))
    if (folder / FAILURE).exists():
        return Trial(folder, values, failure=(folder / FAILURE).read_text("utf-8", "replace").strip() or "failed")
    return None


def _report(ranking: Ranking) -> None:
    from minidnn.sweep import plot
    from minidnn.util import figures  # Matplotlib is slow to import.

    write_atomically(ranking.folder / SETTINGS, to_csv(ranking.setting_rows()))
    write_atomically(ranking.folder / TRIALS, to_csv(ranking.trial_rows()))
    if trial := next((trial for trial in ranking.best.trials if not trial.failure), None):
        write_atomically(ranking.folder / BEST, RunFolder(trial.folder).config.read_bytes())
        figures.save(plot.ranking(ranking), ranking.folder / PLOT)
        figures.save(plot.curves(ranking), ranking.folder / CURVES)


@contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(f"{file}: the file is damaged: {error}") from None
