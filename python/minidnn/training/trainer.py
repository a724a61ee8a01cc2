"""The training loop, as an object that can stop between any two steps, be saved, and go on to the same bits."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn import parallel
from minidnn.engine.model import Front, model_of
from minidnn.engine.samples import Samples
from minidnn.errors import DivergenceError
from minidnn.nn.losses import Metrics
from minidnn.plan.task import Task
from minidnn.plan.values import Value
from minidnn.training import checkpoint, features, head, ranks, statistics
from minidnn.training.checkpoint import Position
from minidnn.training.display import Display, open_display
from minidnn.training.feed import MAX_STEPS, Feed
from minidnn.training.first_look import meet
from minidnn.training.history import Epoch, History
from minidnn.training.settings import Settings
from minidnn.training.splits import Data, Labelled, check_settings, class_weights
from minidnn.training.steps import diverged
from minidnn.util import specs
from minidnn.util.files import StrPath
from minidnn.util.interrupts import Interrupts

type Callback = Callable[[Trainer, Epoch], object]

TICK_SECONDS = 0.15  # Between two looks at the log, the progress bar and Ctrl-C. No result depends on it.


class Trainer:
    """One run of training. Each callback is called as `callback(trainer, epoch)` after every epoch.

    With `feature_cache`, a name for the data, what is computed once for each sample is kept on disk for later runs.
    """

    def __init__(
        self,
        net: Front,
        x: ArrayLike,
        y: ArrayLike,
        settings: Settings,
        *,
        validation: tuple[ArrayLike, ArrayLike] | None = None,
        callbacks: Iterable[Callback] = (),
        progress: bool = True,
        feature_cache: str | None = None,
    ) -> None:
        self.net: Any = net
        self._model, self.settings = model_of(net), Settings.from_data(settings)
        self._data, self._feature_cache = Data.checked(self._model, x, y, validation), feature_cache
        self._callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        if not all(map(callable, self._callbacks)):
            raise specs.refuse("callbacks", "functions of (trainer, epoch)", callbacks)
        self._world = parallel.world()
        self._shows_progress = progress and self._world.is_root

        self._count = self._data.train.samples.count
        self.epochs = self.settings.epochs_for(self._count)
        self._step_epochs = self.epochs - self.settings.solve_head
        self._batch_size = min(self.settings.batch_size, self._count)
        check_settings(self.settings, self._model, self._batch_size, self._world.size)
        self._class_weights = class_weights(self.settings, self._model, self._data.train.targets)
        self._epoch_steps = -(-self._count // self._batch_size)
        self._position = Position()
        self._interrupts = Interrupts()
        self._begun = False
        self._holds_average = False  # Whether the parameters and their average have changed places.
        self._failure: DivergenceError | None = None
        self._tick_steps = 1
        self._clock = 0.0

    @property
    def history(self) -> History:
        return self._position.history

    @property
    def seconds(self) -> float:
        """The wall time of all epochs so far, with their validation and without their callbacks."""
        return math.fsum(self.history.column("seconds")) + self._position.seconds

    @property
    def finished(self) -> bool:
        return self._position.stopped or len(self.history) >= self.epochs

    def stop(self) -> None:
        """From a callback: make this epoch the last."""
        self._position.stopped = True

    def interrupt(self) -> None:
        """From a signal handler or another thread: act as Ctrl-C does."""
        self._interrupts.pending = True

    def run(self) -> History:
        """Train to the end. After Ctrl-C, raises KeyboardInterrupt between two steps; save then, or run again.

        On divergence, the network goes back to the weights of the last whole epoch.
        """
        if self._failure:
            raise self._failure
        with self._model.lock, self._world.together(KeyboardInterrupt, DivergenceError):
            self._begin()
            if not self.finished:
                with self._interrupts.deferred():
                    if self._world.size > 1:
                        ranks.join(self._world, self._model, self._identity, self._spaces())
                    self._train()
            self._hold_average(True)
            if self._world.size > 1:
                self._model.joint_version = self._model.store.version
        return self.history

    def save(self, path: StrPath, extra: Any = None) -> None:
        """Write the model and all that a resumed run needs, atomically. `extra` is any JSON of the caller's."""
        if self._failure:
            raise self._failure
        with self._model.lock:
            self._begin()
            with self._averaged():
                if self._world.is_root:
                    checkpoint.save(path, self._model, self._identity, self._position, self._spaces(), extra)

    def restore(self, path: StrPath) -> None:
        """Go on from a file that `save` wrote, for the same network, settings and data."""
        with self._model.lock:
            self._model.use_optimizer(self.settings.optimizer)
            self._position = checkpoint.restore(path, self._model, self._identity, self._spaces(), self._epoch_steps)
            self._begun, self._failure, self._holds_average = True, None, True
            self._hold_average(False)

    @property
    def _identity(self) -> dict[str, Any]:
        """What must be the same in a resumed run, and on every rank."""
        return {"settings": self.settings.to_fields(), "data": self._data.identity}

    def _spaces(self) -> list[str]:
        """The flat buffers that hold the run's state."""
        optimizer = self.settings.optimizer.state if self._step_epochs else ()
        return [*optimizer, *["average"] * (self.settings.average is not None)]

    def _begin(self) -> None:
        model = self._model
        model.use_optimizer(self.settings.optimizer)
        first, *others = (split.samples for split in self._data.splits)
        if self._begun:
            for samples in (first, *others):  # A restored normalisation may centre them elsewhere.
                model.check_inputs(samples)
            return
        meet(model, first, self._data.train.targets, *others)
        self._start_average()
        self._begun = True

    def _start_average(self) -> None:
        if self.settings.average is not None:
            self._model.store.write_flat("average", self._model.store.flat("parameters").read())

    def _data_at(self, value: Value | None) -> Data:
        options = {"cache": self._feature_cache, "progress": self._shows_progress, "stopped": self._is_interrupted}
        data = self._data.at(self._model, value, **options)
        if data is not self._data:
            self._pause()
        return data

    def _train(self) -> None:
        model = self._model
        self._clock = time.perf_counter()
        if self._shows_progress:
            others = f", {self._world.size} ranks" if self._world.size > 1 else ""
            device = f"{model.backend.name} ({model.device.description})"
            with closing(self._open_display()) as display:
                display.say(f"training on {device} in {model.precision}{others}")
        model.note(temperature=1.0)
        if self.settings.solve_head and not self.history:
            self._solve_head()
        while not self.finished:
            self._take_epochs()

    def _solve_head(self) -> None:
        """Every rank solves it whole, and all then take the first one's."""
        model, data = self._model, self._data_at(head.head_of(self._model).input)
        train = data.train
        solution = head.solve(
            model, train.samples, train.targets, self._class_weights, self.settings.head_penalty, self._is_interrupted
        )
        self._pause()
        model.store.write(self._world.broadcast(solution))
        self._start_average()
        metrics = self._measure(train)
        with closing(self._open_display()) as display:
            self._end_epoch(data, display, metrics, lr=0.0)

    def _take_epochs(self) -> None:
        """To the end, or until a callback changes weights, which may be those that the features came from."""
        model = self._model
        data, feed = self._feed()
        with closing(self._open_display()) as display:
            weights = model.store.flat("parameters")
            try:
                while not self.finished:
                    good = weights.read()
                    self._take_steps(feed, display)
                    if self._world.any(not model.store.is_finite()):
                        raise self._diverged("the weights stopped being finite", self._position.step)
                    loss, accuracy = (self._position.totals / self._count).tolist()
                    metrics = Metrics(loss * model.loss_unit, None if model.loss.task == "numbers" else accuracy)
                    lr = float(f"{self._rates(self._epoch_steps - 1, 1)[0, 0]:.7g}")
                    if self._end_epoch(data, display, metrics, lr) and data is not self._data:
                        return
            except DivergenceError as error:
                self._failure = error
                model.store.write_flat("parameters", good)
                model.optimizer_kind = ""  # Its state is as bad as the weights were.
                raise

    def _feed(self) -> tuple[Data, Feed]:
        model = self._model
        data = self._data_at(None if self.settings.augment else features.last_frozen(model, self._count))
        samples, targets = data.train.samples, model.encode(data.train.targets)
        return data, Feed(
            model, self._task(samples, self._batch_size), samples, targets, self._class_weights, self._world
        )

    def _task(self, samples: Samples, rows: int) -> Task:
        return self.settings.task(rows, samples.dtype, samples.channels, samples.value)

    def _open_display(self) -> Display:
        if not self._shows_progress:
            return Display()
        done = len(self.history) * self._count + min(self._position.step * self._batch_size, self._count)
        return open_display(self.epochs, self._count, done, "samples" if self._model.graph.input.flat else "images")

    def _take_steps(self, feed: Feed, display: Display) -> None:
        """The rest of the epoch's steps, in ticks."""
        position, count, size = self._position, self._count, self._batch_size
        order = np.arange(count, dtype=np.int32)
        if self.settings.shuffle:
            np.random.default_rng([self._model.step - position.step, self._model.seed, 1]).shuffle(order)
        while position.step < self._epoch_steps:
            steps = max(1, min(self._tick_steps, count // size - position.step))
            batches = order[position.step * size :][: steps * size].reshape(steps, -1)
            log = feed.run(batches, self._rates(position.step, steps))
            elapsed = self._count_time()
            # One exchange: the log is summed, and all ranks learn the same pace and whether to stop.
            shared = self._world.sum(np.append(log, [[elapsed, self._interrupts.pending]], axis=0))
            log, (elapsed, interrupted) = shared[:-1], shared[-1]
            self._record(log, batches.size, min((position.step + steps) * size, count), display)
            wanted = int(steps * TICK_SECONDS * self._world.size / max(elapsed, 1e-6))
            if steps == self._tick_steps or wanted < steps:
                self._tick_steps = max(1, min(wanted, 8 * steps, MAX_STEPS))
            self._stop_if(interrupted)

    def _record(self, log: NDArray[np.float64], samples: int, seen: int, display: Display) -> None:
        """Some steps' rows of the log, for that many samples, which make `seen` in this epoch."""
        position = self._position
        if not np.isfinite(log).all():
            row = int(np.isfinite(log[:, 0]).argmin())
            raise self._diverged(f"the loss became {log[row, 0]}", position.step + row + 1)
        # Added one by one, so that the sums do not depend on where the ticks fell.
        position.totals = np.cumsum([position.totals, *log], axis=0)[-1]
        position.step += len(log)
        display.advance(samples, len(self.history) + 1, position.totals[0] / seen * self._model.loss_unit)

    def _rates(self, first: int, steps: int) -> NDArray[np.float32]:
        """For these steps of the epoch."""
        in_run = (len(self.history) - self.settings.solve_head) * self._epoch_steps + first + np.arange(steps)
        total = self._step_epochs * self._epoch_steps
        return self.settings.rates(in_run, total, self._position.trend, self._model.updates)

    def _end_epoch(self, data: Data, display: Display, trained: Metrics, lr: float) -> bool:
        """Returns whether a callback changed any weights."""
        model, position, settings, history = self._model, self._position, self.settings, self.history
        if self._world.size > 1 and model.variables(statistics=True):
            ranks.copy_root_weights(self._world, model, self._spaces())
        with self._averaged():
            if position.step:
                statistics.settle(model, data.train.samples, -(-self._batch_size // self._world.size))
            validated = self._measure(data.validation) if data.validation else None
            if validated and not math.isfinite(validated.loss):
                raise self._diverged(f"the validation loss became {validated.loss}", position.step)
            self._count_time()
            epoch = Epoch.of(len(history) + 1, trained, validated, lr, position.seconds)
            held = len(data.validation.targets) if data.validation and not settings.patience else None
            epoch = replace(epoch, best=history.is_best(epoch, settings.class_weights == "balanced", held))
            position.next_epoch(epoch, settings.schedule.observe(position.trend, (validated or epoch).loss))
            if settings.patience and position.epochs_without_gain() >= settings.patience:
                self.stop()
            display.finish_epoch(epoch)
            version = model.store.version
            with self._interrupts.impatient(self._world.size == 1), self._world.together(), parallel.alone():
                for callback in self._callbacks if self._world.is_root else ():
                    callback(self, epoch)
            changed = model.store.version != version
        position.stopped = self._world.any(position.stopped)
        self._clock = time.perf_counter()
        self._stop_if(self._world.any(self._interrupts.pending))
        return self._world.any(changed)

    def _measure(self, split: Labelled) -> Metrics:
        scores = split.scores(self._model, self._world, self._is_interrupted)
        self._pause()
        every = np.concatenate([batch for share in self._world.gather(scores) for batch in share])
        with np.errstate(invalid="ignore", over="ignore"):  # A diverged network scores NaN, which the caller reports.
            return self._model.loss.metrics(every, split.targets)

    def _is_interrupted(self) -> bool:
        return self._interrupts.pending

    def _pause(self) -> None:
        """A point at which the state is whole, and every rank can stop."""
        self._count_time()
        self._stop_if(self._world.any(self._interrupts.pending))

    def _count_time(self) -> float:
        now = time.perf_counter()
        elapsed, self._clock = now - self._clock, now
        self._position.seconds += elapsed
        return elapsed

    def _stop_if(self, interrupted: float) -> None:
        if interrupted:
            self._interrupts.pending = False
            raise KeyboardInterrupt

    def _diverged(self, what: str, step_in_epoch: int) -> DivergenceError:
        epochs = len(self.history)
        step = epochs * self._epoch_steps + step_in_epoch
        return diverged(f"{what} at step {step:,}, in epoch {epochs + 1}", self.settings.optimizer.lr)

    def _hold_average(self, wanted: bool) -> None:
        if self.settings.average is not None and wanted != self._holds_average:
            self._model.store.swap_with_average()
        self._holds_average = wanted

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        """Inside, the network's weights are their running average, if there is one."""
        before = self._holds_average
        self._hold_average(True)
        try:
            yield
        finally:
            self._hold_average(before)
