"""A graph on a device: its state, its memory, and the plans bound to that memory and compiled."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn import _native
from minidnn.engine.store import FLAT_SPACES, Store
from minidnn.errors import InputError, OutOfMemoryError
from minidnn.nn.preprocessing import InputNormalization
from minidnn.plan.emitter import ARENA, PlannedOp, Recipe, Ref
from minidnn.plan.graph import Graph, Variable
from minidnn.plan.layout import Layout, Traits
from minidnn.plan.nodes import Normalization
from minidnn.plan.program import Loss, Plan, Task
from minidnn.training.optimizers import Optimizer
from minidnn.util import tensors
from minidnn.util.specs import INT32_MAX
from minidnn.util.tensors import format_bytes

CACHED_STEPS = 16
INPUT_SPACES = ("input scale", "input shift")


@dataclass
class Derived:
    """A tensor that the host computes from the variables, such as a filter with a batch normalisation folded in."""

    tensor: _native.Tensor
    recipe: Recipe
    version: int = -1


class Step:
    """A compiled plan and the tables that feed it."""

    def __init__(self, engine: "Engine", plan: Plan, buffers: Mapping[str, _native.Buffer]) -> None:
        self.plan, self.buffers = plan, buffers
        self._store = engine.store
        self._derived = [engine.derived(ref, buffers[ref.space], recipe) for ref, recipe in plan.recipes.items()]
        self._tables = {space: self.tensor(ref) for space, ref in plan.spaces.items()}
        self._shapes = {space: (ref.dtype, ref.shape[1:]) for space, ref in plan.spaces.items()}
        self._result = self.tensor(plan.result) if plan.result else None
        self._trains = plan.task.goal in ("train", "statistics")

        def compile_ops(ops: list[PlannedOp]) -> _native.Program:
            return engine.device.compile([_native.op(op.name, **self._bind(op.fields)) for op in ops])

        # Where ranks share a batch, the update is a program of its own, and gradients are exchanged before it.
        apart = [op for op in plan.ops if op.phase == "update" and plan.task.global_rows]
        together = plan.ops[: len(plan.ops) - len(apart)]
        self.program = compile_ops(together or apart)
        self._update = compile_ops(apart) if apart and together else None
        if plan.task.rows:
            self.write("order", np.arange(plan.task.batches * plan.task.rows, dtype=np.int32) % plan.samples)

    def tensor(self, ref: Ref) -> _native.Tensor:
        return self.buffers[ref.space].view(ref.offset, ref.dtype, ref.shape)

    def write(self, table: str, array: NDArray[Any]) -> None:
        """Fill a table's leading rows from a contiguous array of its type."""
        tensor = self._tables[table]
        if array.nbytes != tensor.nbytes:
            dtype, row = self._shapes[table]
            tensor = self.buffers[table].view(0, dtype, (array.size // math.prod(row), *row))
        tensor.write(array)

    def start_at(self, step: int, rates: NDArray[np.float32]) -> None:
        """Set the clock, and the rates of the steps to come."""
        self.write("clock", np.array([step & INT32_MAX, 0], np.int32))
        self.write("rates", rates)

    def run(self, times: int = 1, exchange: Callable[[], None] | None = None) -> None:
        store = self._store
        for derived in self._derived:
            if derived.version != store.version:
                tensors.write(derived.tensor, derived.recipe(store.block))
        if exchange is None:
            self.program.run(times)
        else:
            for _ in range(times):
                self._run_shared(exchange)
        store.version += self._trains
        for derived in self._derived:  # A training program derives from frozen variables only.
            derived.version = store.version

    def result(self) -> NDArray[np.float32]:
        """What an inference program computed, with its padding."""
        assert self._result is not None
        return tensors.read(self._result)

    def log(self) -> NDArray[np.float32]:
        """A row a step: the sum of the losses, and the count of right answers."""
        return self._tables["log"].read().reshape(-1, 2)

    def _run_shared(self, exchange: Callable[[], None]) -> None:
        if self._update:
            self.program.run()
        else:
            self._store.clear("gradients")
        exchange()
        (self._update or self.program).run()

    def _bind(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: self.tensor(value) if isinstance(value, Ref) else self._bind(value) if type(value) is dict else value
            for name, value in fields.items()
        }


class Engine:
    """All programs share one arena, so hold `lock` from loading a step's tables until its results are read."""

    def __init__(
        self, graph: Graph, device: _native.Device, loss: Loss, seed: int, frozen: Collection[Variable] = ()
    ) -> None:
        traits = Traits(
            device.activation_type, device.channel_multiple, device.input_channel_multiple, device.fuses_pool
        )
        self.graph, self.device, self.loss, self.seed = graph, device, loss, seed
        self.layout = Layout(graph, traits, frozen)
        self.store = Store(device, self.layout)
        self.lock = threading.RLock()
        self.normalization: InputNormalization | None = None
        self.step = 0  # Training steps so far; keys all randomness.
        self.optimizer_kind = ""  # Whose state the flat buffers hold.
        self.updates = 0  # By that optimiser.

        # The largest tensor of one sample, in elements.
        values = [graph.input, *(node.y for node in graph.nodes)]
        self.widest = max(value.h * value.w * self.layout.channels(value) for value in values)
        norms = (node for node in graph.nodes if isinstance(node, Normalization))
        self.trained_norms = [node for node in norms if node.trained not in self.layout.frozen]
        self._steps: OrderedDict[Task, Step] = OrderedDict()
        self._derived: dict[str, Derived] = {}
        self._shared: dict[str, _native.Buffer] = {}

        needed, free = self.store.nbytes("parameters"), device.free_memory()
        if needed * 3 // 2 > free:  # The bf16 mirror, or on the host the arrays on their way in.
            raise OutOfMemoryError(
                f"the network's parameters need {format_bytes(needed * 3 // 2)}, and {format_bytes(free)} is free; "
                "make it smaller"
            )
        self._shared.update((space, device.allocate(4 * self.layout.channels(graph.input))) for space in INPUT_SPACES)
        self.set_normalization(None)

    def set_normalization(self, normalization: InputNormalization | None) -> None:
        """None is the identity."""
        self.normalization = normalization
        x = self.graph.input
        identity = np.ones(x.c, np.float32), np.zeros(x.c, np.float32)
        values = (normalization.scale, normalization.shift) if normalization else identity
        for space, array in zip(INPUT_SPACES, values, strict=True):
            tensors.write(self._shared[space].view(0, "f32", (1, 1, 1, self.layout.channels(x))), array)

    def use_optimizer(self, optimizer: Optimizer) -> None:
        """Momentum carries over from call to call, until an optimiser of another kind takes over."""
        if not self.layout.trained:
            raise InputError("the network has nothing to train: it has no weights, or all of them are frozen")
        if optimizer.kind != self.optimizer_kind:
            for space in optimizer.state:
                self.store.clear(space)
            self.optimizer_kind, self.updates = optimizer.kind, 0

    def cached(self, task: Task) -> Step:
        step = self._steps.get(task)
        if step is None:
            while len(self._steps) >= CACHED_STEPS:
                self._steps.popitem(last=False)
            step = self.compile(task)
            self._steps[task] = step
        self._steps.move_to_end(task)
        return step

    def compile(self, task: Task, given: Mapping[str, _native.Buffer] | None = None) -> Step:
        """A new step. `given` holds tables that it shares with another."""
        given = given or {}
        if task.rows * self.widest > INT32_MAX:
            needed = f"a tensor of {task.rows * self.widest:,} elements, and the limit is {INT32_MAX:,}"
            raise self._too_large(task, needed)
        plan = self.plan(task)
        # The host promises memory that it does not have, so an allocation that succeeds proves nothing.
        needed = f"{format_bytes(self.bytes_needed(plan, given))} more memory"
        if not self.fits(plan, given):
            raise self._too_large(task, f"{needed}, and {format_bytes(self.device.free_memory())} is free")
        try:
            buffers = {space: given.get(space) or self._buffer(ref) for space, ref in plan.spaces.items()}
            return Step(self, plan, {**buffers, ARENA: self._arena(plan.arena_bytes)})
        except MemoryError as error:
            needed = f"over {needed} ({error})"
        # Outside the handler, whose traceback holds the buffers. Kept, they would crowd out a smaller batch.
        buffers = {}
        self._drop_arena()
        raise self._too_large(task, needed, largest=task.rows // 2)

    def plan(self, task: Task) -> Plan:
        return Plan(self.layout, self.loss, self.seed, task)

    def bytes_needed(self, plan: Plan, given: Collection[str] = ()) -> int:
        """What compiling this plan would add."""
        held = {*given, *self.store.buffers, *self._shared}
        total = sum(ref.nbytes for space, ref in plan.spaces.items() if space not in held)
        return total + max(plan.arena_bytes - (self._shared[ARENA].nbytes if ARENA in held else 0), 0)

    def fits(self, plan: Plan, given: Collection[str] = (), share: float = 0.95) -> bool:
        """Whether it needs at most this share of the free memory. Kernels need some for their own scratch."""
        return self.bytes_needed(plan, given) <= share * self.device.free_memory()

    def derived(self, ref: Ref, buffer: _native.Buffer, recipe: Recipe) -> Derived:
        if ref.space not in self._derived:
            self._shared[ref.space] = buffer
            self._derived[ref.space] = Derived(buffer.view(0, ref.dtype, ref.shape), recipe)
        return self._derived[ref.space]

    def _buffer(self, ref: Ref) -> _native.Buffer:
        if ref.space in FLAT_SPACES:
            return self.store.buffer(ref.space)
        return self._shared.get(ref.space) or self.device.allocate(ref.nbytes)

    def _arena(self, nbytes: int) -> _native.Buffer:
        if ARENA not in self._shared or self._shared[ARENA].nbytes < nbytes:
            self._drop_arena()
            self._shared[ARENA] = self.device.allocate(max(nbytes, 256))
        return self._shared[ARENA]

    def _drop_arena(self) -> None:
        self._steps.clear()  # They would keep it alive.
        self._shared.pop(ARENA, None)

    def _too_large(self, task: Task, needed: str, largest: int = INT32_MAX) -> OutOfMemoryError:
        rows = 1 << min(task.rows - 1, INT32_MAX // self.widest, largest).bit_length() >> 1
        share = 0.8 if self.device.is_host else 0.4  # A GPU's scratch is not in the plan, and can match the arena.
        while rows and not self.fits(self.plan(replace(task, rows=rows, batches=1, samples=0)), share=share):
            rows //= 2
        advice = f"a batch size of {rows:,} fits" if rows else "not even one sample fits, so make the network smaller"
        return OutOfMemoryError(f"a batch of {task.rows:,} needs {needed}; {advice}")
