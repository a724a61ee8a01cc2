"""The training loop, as an object that can stop between any two steps, be saved, and go on to the same bits."""

import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn import parallel
from minidnn.engine import inference
from minidnn.engine.model import Front, model_of
from minidnn.engine.samples import Samples
from minidnn.errors import DivergenceError, InputError
from minidnn.nn.losses import Metrics
from minidnn.training import checkpoint, ranks, statistics
from minidnn.training.checkpoint import Position
from minidnn.training.display import Display, open_display
from minidnn.training.feed import MAX_STEPS, Feed
from minidnn.training.first_look import meet
from minidnn.training.history import Epoch, History
from minidnn.training.interrupts import Interrupts
from minidnn.training.settings import Settings
from minidnn.training.steps import diverged, loss_unit
from minidnn.util import specs
from minidnn.util.files import StrPath

Callback: TypeAlias = Callable[["Trainer", Epoch], object]

TICK_SECONDS = 0.15  # Between two looks at the log, the progress bar and Ctrl-C. No result depends on it.
FEW_SAMPLES = 30  # For validation.


class Trainer:
    """One run of training. Each callback is called as `callback(trainer, epoch)` after every epoch."""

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
    ) -> None:
        self.net: Any = net
        self._model, self.settings = model_of(net), Settings.from_data(settings)
        self._samples = self._model.check_inputs(x)
        self._targets = self._model.check_targets(y, self._samples)
        self._validation = None if validation is None else self._check_validation(validation)
        self._callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        if not all(map(callable, self._callbacks)):
            raise specs.refuse("callbacks", "functions of (trainer, epoch)", callbacks)
        self._world = parallel.world()
        self._shows_progress = progress and self._world.is_root

        self.epochs = self.settings.epochs_for(self._samples.count)
        self._batch_size = min(self.settings.batch_size, self._samples.count)
        self._class_weights = self._check_settings()
        self._epoch_steps = -(-self._samples.count // self._batch_size)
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

    def _check_validation(self, validation: Any) -> tuple[Samples, NDArray[Any]]:
        if not isinstance(validation, tuple | list) or len(validation) != 2:
            raise specs.refuse("validation", "a pair, (x, y)", validation)
        samples = self._model.check_inputs(validation[0], "validation x")
        return samples, self._model.check_targets(validation[1], samples, "validation y")

    def _check_settings(self) -> NDArray[np.float32] | None:
        """Returns the class weights."""
        settings, model, weights = self.settings, self._model, self.settings.class_weights
        if settings.augment and model.graph.input.flat:
            raise InputError(f"augmentation needs images, and the network's input is a vector of {model.graph.input}")
        if model.loss.task == "numbers" and (settings.label_smoothing or weights is not None):
            raise InputError(
                f"label smoothing and class weights are for classes; leave them out with loss='{model.loss.kind}'"
            )
        lone = (node.label for node in statistics.trained_norms(model) if node.pixels == 1)
        if self._batch_size <= self._world.size and (name := next(lone, None)):
            raise InputError(f"{name} would normalise one sample by itself, which erases it; use a larger batch")
        if isinstance(weights, str):
            return model.loss.balanced_weights(self._targets, model.outputs).astype(np.float32)
        if weights is not None and len(weights) != model.outputs:
            raise InputError(f"there are {len(weights):,} class weights, but the network has {model.outputs:,} outputs")
        return None if weights is None else np.array(weights, np.float32)

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        """What must be the same in a resumed run, and on every rank."""
        splits = filter(None, [(self._samples, self._targets), self._validation])
        return {"settings": self.settings.to_fields(), "data": [checkpoint.data_identity(*split) for split in splits]}

    def _spaces(self) -> list[str]:
        """The flat buffers that hold the run's state."""
        return [*self.settings.optimizer.state, *["average"] * (self.settings.average is not None)]

    def _begin(self) -> None:
        model = self._model
        model.use_optimizer(self.settings.optimizer)
        inputs = [self._samples, *([self._validation[0]] if self._validation else [])]
        if self._begun:
            for samples in inputs:  # A restored normalisation may centre them elsewhere.
                model.check_inputs(samples)
            return
        meet(model, self._samples, self._targets, *inputs[1:])
        if self.settings.average is not None:
            model.store.write_flat("average", model.store.flat("parameters").read())
        self._begun = True

    def _train(self) -> None:
        model, samples = self._model, self._samples
        self._clock = time.perf_counter()
        task = self.settings.task(self._batch_size, samples.dtype, samples.channels, samples.value)
        feed = Feed(model, task, samples, model.encode(self._targets), self._class_weights, self._world)
        model.note(temperature=1.0)
        with closing(self._open_display()) as display:
            weights = model.store.flat("parameters")
            good = weights.read()
            try:
                while not self.finished:
                    self._take_steps(feed, display)
                    if self._world.any(not np.isfinite(weights.read()).all()):
                        raise self._diverged("the weights stopped being finite", self._position.step)
                    self._end_epoch(display)
                    good = weights.read()
            except DivergenceError as error:
                self._failure = error
                model.store.write_flat("parameters", good)
                model.optimizer_kind = ""  # Its state is as bad as the weights were.
                raise

    def _open_display(self) -> Display:
        if not self._shows_progress:
            return Display()
        model, count = self._model, self._samples.count
        done = len(self.history) * count + min(self._position.step * self._batch_size, count)
        display = open_display(self.epochs, count, done, "samples" if model.graph.input.flat else "images")
        others = f", {self._world.size} ranks" if self._world.size > 1 else ""
        display.say(f"training on {model.backend.name} ({model.device.description}) in {model.precision}{others}")
        return display

    def _take_steps(self, feed: Feed, display: Display) -> None:
        """The rest of the epoch's steps, in ticks."""
        position, count, size = self._position, self._samples.count, self._batch_size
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
            if not np.isfinite(log).all():
                row = int(np.isfinite(log[:, 0]).argmin())
                raise self._diverged(f"the loss became {log[row, 0]}", position.step + row + 1)
            # Added one by one, so that the sums do not depend on where the ticks fell.
            position.totals = np.cumsum([position.totals, *log], axis=0)[-1]
            position.step += steps
            wanted = int(steps * TICK_SECONDS * self._world.size / max(elapsed, 1e-6))
            if steps == self._tick_steps or wanted < steps:
                self._tick_steps = max(1, min(wanted, 8 * steps, MAX_STEPS))
            loss = position.totals[0] / min(position.step * size, count) * loss_unit(self._model)
            display.advance(batches.size, len(self.history) + 1, loss)
            self._stop_if(interrupted)

    def _rates(self, first: int, steps: int) -> NDArray[np.float32]:
        """The table of `Rates` (include/minidnn/update.h) for these steps of the epoch."""
        settings, ahead = self.settings, np.arange(steps)
        in_run = len(self.history) * self._epoch_steps + first + ahead
        factors = settings.schedule.factors(in_run, self.epochs * self._epoch_steps, self._position.trend)
        rates = np.zeros((steps, 4), np.float32)
        rates[:, 0] = settings.optimizer.lr * factors
        rates[:, 1], rates[:, 2] = settings.optimizer.corrections(self._model.updates + 1 + ahead)
        if settings.average is not None:
            # Corrected as Adam's moments are, so that the untrained first weights have no share in the average.
            rates[:, 3] = (1 - settings.average) / (1 - settings.average ** (in_run + 1))
        return rates

    def _end_epoch(self, display: Display) -> None:
        model, position, settings, history = self._model, self._position, self.settings, self.history
        if self._world.size > 1 and model.variables(statistics=True):
            ranks.copy_root_weights(self._world, model, self._spaces())
        with self._averaged():
            statistics.settle(model, self._samples, -(-self._batch_size // self._world.size))
            loss, accuracy = (position.totals / self._samples.count).tolist()
            validated = self._validate()
            self._count_time()
            epoch = Epoch(
                number=len(history) + 1,
                loss=loss * loss_unit(model),
                accuracy=None if model.loss.task == "numbers" else accuracy,
                val_loss=validated.loss if validated else None,
                val_accuracy=validated.accuracy if validated else None,
                val_balanced_accuracy=validated.balanced_accuracy if validated else None,
                lr=float(f"{self._rates(self._epoch_steps - 1, 1)[0, 0]:.7g}"),
                seconds=position.seconds,
                best=False,
            )
            epoch = replace(epoch, best=self._is_best(epoch))
            position.next_epoch(epoch, settings.schedule.observe(position.trend, (validated or epoch).loss))
            if settings.patience and position.epochs_without_gain() >= settings.patience:
                self.stop()
            display.finish_epoch(epoch)
            with self._interrupts.impatient(self._world.size == 1), self._world.together(), parallel.alone():
                for callback in self._callbacks if self._world.is_root else ():
                    callback(self, epoch)
        position.stopped = self._world.any(position.stopped)
        self._clock = time.perf_counter()
        self._stop_if(self._world.any(self._interrupts.pending))

    def _is_best(self, epoch: Epoch) -> bool:
        """A few samples would favour an early epoch by luck, so a later one may trail the highest accuracy by one."""
        balanced = self.settings.class_weights == "balanced"
        if self.history.is_beaten_by(epoch, balanced):
            return True
        count = self._validation[0].count if self._validation else 0
        if epoch.val_accuracy is None or count >= FEW_SAMPLES or self.settings.patience:
            return False
        highest = max(earlier.merit(balanced) for earlier in self.history)
        return round((highest - epoch.merit(balanced)) * count) <= 1

    def _validate(self) -> Metrics | None:
        if self._validation is None:
            return None
        (samples, targets), model, scores = self._validation, self._model, []
        for rows in inference.batches(model, samples, None, self._world.share(samples.count)):
            if self._interrupts.pending:
                break
            scores.append(inference.scores(model, samples, targets, rows, model.card.flip_average))
        self._count_time()
        self._stop_if(self._world.any(self._interrupts.pending))
        every = np.concatenate([batch for share in self._world.gather(scores) for batch in share])
        if not math.isfinite(loss := every[:, 0].mean()):
            raise self._diverged(f"the validation loss became {loss}", self._position.step)
        return model.loss.metrics(every, targets)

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
