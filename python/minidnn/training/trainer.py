"""The training loop, as an object that can stop between any two steps, be saved, and go on to the same bits."""

import math
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn import parallel
from minidnn.engine.inference import Metrics
from minidnn.engine.samples import Samples
from minidnn.errors import DivergenceError, InputError
from minidnn.plan.program import training_task
from minidnn.training import checkpoint
from minidnn.training.checkpoint import Position
from minidnn.training.display import Display, open_display
from minidnn.training.feed import MAX_STEPS, Feed
from minidnn.training.history import Epoch, History
from minidnn.training.interrupts import Interrupts
from minidnn.training.settings import Settings
from minidnn.util import specs
from minidnn.util.files import StrPath

if TYPE_CHECKING:
    from minidnn.network import Network

Callback: TypeAlias = Callable[["Trainer", Epoch], object]

TICK_SECONDS = 0.15  # Between two looks at the log, the progress bar and Ctrl-C. No result depends on it.
FEW_SAMPLES = 30  # For validation.


def diverged(what: str, lr: float) -> DivergenceError:
    return DivergenceError(f"training diverged: {what}; try a lower learning rate than {lr:g}, or clip the gradient")


class Trainer:
    """One run of training. Each callback is called as `callback(trainer, epoch)` after every epoch."""

    def __init__(
        self,
        net: "Network",
        x: ArrayLike,
        y: ArrayLike,
        settings: Settings,
        *,
        validation: tuple[ArrayLike, ArrayLike] | None = None,
        callbacks: Iterable[Callback] = (),
        progress: bool = True,
    ) -> None:
        self.net, self.settings = net, Settings.from_data(settings)
        self._samples = net.check_inputs(x)
        self._targets = net.check_targets(y, self._samples)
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
        with self.net.engine.lock, self._world.together(KeyboardInterrupt, DivergenceError):
            self._begin()
            if not self.finished:
                with self._interrupts.deferred():
                    self._join_ranks()
                    self._train()
            self._hold_average(True)
        return self.history

    def save(self, path: StrPath, extra: Any = None) -> None:
        """Write the model and all that a resumed run needs, atomically. `extra` is any JSON of the caller's."""
        if self._failure:
            raise self._failure
        with self.net.engine.lock:
            self._begin()
            with self._averaged():
                checkpoint.save(path, self.net, self._identity(), self._position, self._spaces(), extra)

    def restore(self, path: StrPath) -> None:
        """Go on from a file that `save` wrote, for the same network, settings and data."""
        with self.net.engine.lock:
            self.net.engine.use_optimizer(self.settings.optimizer)
            self._position = checkpoint.restore(path, self.net, self._identity(), self._spaces(), self._epoch_steps)
            self._begun, self._failure, self._holds_average = True, None, True
            self._hold_average(False)

    def _check_validation(self, validation: Any) -> tuple[Samples, NDArray[Any]]:
        if not isinstance(validation, tuple | list) or len(validation) != 2:
            raise specs.refuse("validation", "a pair, (x, y)", validation)
        samples = self.net.check_inputs(validation[0], "validation x")
        return samples, self.net.check_targets(validation[1], samples, "validation y")

    def _check_settings(self) -> NDArray[np.float32] | None:
        """Returns the class weights."""
        settings, net, weights = self.settings, self.net, self.settings.class_weights
        if settings.augment and net.graph.input.flat:
            raise InputError(f"augmentation needs images, and the network's input is a vector of {net.graph.input}")
        if net.loss == "mse" and (settings.label_smoothing or weights is not None):
            raise InputError("label smoothing and class weights are for classes; leave them out with loss='mse'")
        lone = (node.label for node in net.engine.trained_norms if node.x.size == node.x.c)
        if self._batch_size <= self._world.size and (name := next(lone, None)):
            raise InputError(f"{name} would normalise one sample by itself, which erases it; use a larger batch")
        if isinstance(weights, str):
            counts = np.bincount(self._targets, minlength=net.outputs)
            return np.asarray(counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1), np.float32)
        if weights is not None and len(weights) != net.outputs:
            raise InputError(f"there are {len(weights):,} class weights, but the network has {net.outputs:,} outputs")
        return None if weights is None else np.array(weights, np.float32)

    def _identity(self) -> dict[str, Any]:
        """What must be the same in a resumed run, and on every rank. The inputs are sampled, to keep it quick."""
        data = []
        for samples, targets in filter(None, [(self._samples, self._targets), self._validation]):
            some = samples.take(np.unique(np.linspace(0, samples.count - 1, 32).astype(np.int64)))
            data.append([samples.count, zlib.crc32(some.astype(np.float32).data, zlib.crc32(targets.data))])
        return {"settings": self.settings.to_fields(), "data": data}

    def _spaces(self) -> list[str]:
        """The flat buffers that hold the run's state."""
        return [*self.settings.optimizer.state, *["average"] * (self.settings.average is not None)]

    def _begin(self) -> None:
        net, store = self.net, self.net.engine.store
        net.engine.use_optimizer(self.settings.optimizer)
        if self._begun:
            return
        before = net.normalization
        net.meet(self._samples, self._targets)
        if self._validation and net.normalization is not before:
            try:
                net.check_inputs(self._validation[0].array, "validation x")
            except InputError:
                net.engine.set_normalization(before)  # It may be the training data that is on the wrong scale.
                raise
        if self.settings.average is not None:
            store.write_flat("average", store.flat("parameters").read())
        self._begun = True

    def _join_ranks(self) -> None:
        if self._world.size > 1:
            mine = {**self._identity(), "network": self.net.blueprint.to_fields(), "step": self.net.step}
            others = self._world.gather(mine)
            if different := [key for key in mine if any(other[key] != mine[key] for other in others)]:
                raise InputError(f"the ranks differ in their {different[0]}; give all the same data, settings and seed")
            # Gradients are summed as they lie, padding and all.
            device = self.net.engine.device
            kinds = self._world.gather((device.channel_multiple, device.input_channel_multiple, device.description))
            if odd := [kind for kind in kinds if kind[:2] != kinds[0][:2]]:
                raise InputError(
                    f"ranks on {kinds[0][2]} and on {odd[0][2]} cannot train together; "
                    "give all the same device and, on CPUs, the same MINIDNN_ISA"
                )
            self._copy_root_weights()

    def _copy_root_weights(self) -> None:
        """Ranks agree on everything but the running statistics, which each takes from its own share."""
        store = self.net.engine.store
        for space in ("parameters", *(space for space in self._spaces() if space == "average")):
            store.write_flat(space, self._world.from_root(store.flat(space).read()))

    def _train(self) -> None:
        net, settings, samples = self.net, self.settings, self._samples
        self._clock = time.perf_counter()
        task = training_task(settings, self._batch_size, samples.dtype, samples.channels)
        feed = Feed(net.engine, task, samples, self._targets, self._class_weights, self._world)
        with closing(self._open_display()) as display:
            weights = net.engine.store.flat("parameters")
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
                net.engine.store.write_flat("parameters", good)
                net.engine.optimizer_kind = ""  # Its state is as bad as the weights were.
                raise

    def _open_display(self) -> Display:
        if not self._shows_progress:
            return Display()
        net, count = self.net, self._samples.count
        done = len(self.history) * count + min(self._position.step * self._batch_size, count)
        display = open_display(self.epochs, count, done, "samples" if net.graph.input.flat else "images")
        ranks = f", {self._world.size} ranks" if self._world.size > 1 else ""
        display.say(f"training on {net.device} ({net.device_description}) in {net.precision}{ranks}")
        return display

    def _take_steps(self, feed: Feed, display: Display) -> None:
        """The rest of the epoch's steps, in ticks."""
        position, count, size = self._position, self._samples.count, self._batch_size
        order = np.arange(count, dtype=np.int32)
        if self.settings.shuffle:
            np.random.default_rng([self.net.step - position.step, self.net.seed, 1]).shuffle(order)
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
            display.advance(batches.size, len(self.history) + 1, position.totals[0] / min(position.step * size, count))
            self._stop_if(interrupted)

    def _rates(self, first: int, steps: int) -> NDArray[np.float32]:
        """The table of `Rates` (include/minidnn/update.h) for these steps of the epoch."""
        settings, ahead = self.settings, np.arange(steps)
        in_run = len(self.history) * self._epoch_steps + first + ahead
        factors = settings.schedule.factors(in_run, self.epochs * self._epoch_steps, self._position.trend)
        rates = np.zeros((steps, 4), np.float32)
        rates[:, 0] = settings.optimizer.lr * factors
        rates[:, 1], rates[:, 2] = settings.optimizer.corrections(self.net.engine.updates + 1 + ahead)
        if settings.average is not None:
            # Corrected as Adam's moments are, so that the untrained first weights have no share in the average.
            rates[:, 3] = (1 - settings.average) / (1 - settings.average ** (in_run + 1))
        return rates

    def _end_epoch(self, display: Display) -> None:
        position, settings, history = self._position, self.settings, self.history
        if self._world.size > 1 and self.net.statistics():
            self._copy_root_weights()
        with self._averaged():
            self.net.inference.settle_statistics(self._samples)
            trained = self.net.inference.metrics(position.totals, self._samples.count)
            validated = self._validate()
            val_loss, val_accuracy = (validated.loss, validated.accuracy) if validated else (None, None)
            self._count_time()
            epoch = Epoch(
                number=len(history) + 1,
                loss=trained.loss,
                accuracy=trained.accuracy,
                val_loss=val_loss,
                val_accuracy=val_accuracy,
                lr=float(f"{self._rates(self._epoch_steps - 1, 1)[0, 0]:.7g}"),
                seconds=position.seconds,
                best=history.is_beaten_by(val_loss, val_accuracy) or self._is_level(val_accuracy),
            )
            position.next_epoch(epoch, settings.schedule.observe(position.trend, (validated or trained).loss))
            if settings.patience and position.epochs_without_gain() >= settings.patience:
                self.stop()
            display.finish_epoch(epoch)
            with self._interrupts.impatient(self._world.size == 1), self._world.together(), parallel.alone():
                for callback in self._callbacks if self._world.is_root else ():
                    callback(self, epoch)
        position.stopped = self._world.any(position.stopped)
        self._clock = time.perf_counter()
        self._stop_if(self._world.any(self._interrupts.pending))

    def _is_level(self, accuracy: float | None) -> bool:
        """A few samples would favour an early epoch by luck, so a later one may trail the highest accuracy by one."""
        count = self._validation[0].count if self._validation else 0
        if accuracy is None or count >= FEW_SAMPLES or self.settings.patience:
            return False
        return bool(round((max(self.history.column("val_accuracy")) - accuracy) * count) <= 1)

    def _validate(self) -> Metrics | None:
        if self._validation is None:
            return None
        (samples, targets), inference, totals = self._validation, self.net.inference, np.zeros(2)
        for rows in inference.batches(self._world.share(samples.count), None):
            if self._interrupts.pending:
                break
            totals += inference.score(samples, targets, rows, self.net.flip_average)
        self._count_time()
        self._stop_if(self._world.any(self._interrupts.pending))
        metrics = inference.metrics(self._world.sum(totals), samples.count)
        if not math.isfinite(metrics.loss):
            raise self._diverged(f"the validation loss became {metrics.loss}", self._position.step)
        return metrics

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
            self.net.engine.store.swap_with_average()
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
