"""A graph on a device: its variables, its memory, and the programs that are compiled for it."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import accumulate

from minidnn import _native
from minidnn.engine.step import Derived, Step
from minidnn.engine.store import FLAT_SPACES, Store
from minidnn.errors import InputError, OutOfMemoryError
from minidnn.nn.losses import Loss
from minidnn.nn.preprocessing import Normalization
from minidnn.plan.emitter import ARENA, Recipe, Ref
from minidnn.plan.graph import Graph
from minidnn.plan.layout import Traits
from minidnn.plan.program import Plan
from minidnn.plan.task import Task, UpdateRule
from minidnn.plan.values import Value, Variable
from minidnn.util import tensors
from minidnn.util.specs import INT32_MAX
from minidnn.util.tensors import format_bytes

CACHED_STEPS = 16
INPUT_SPACES = ("input scale", "input shift")


class Engine:
    """All programs share one arena, so hold `lock` from loading a step's tables until its results are read."""

    def __init__(
        self,
        graph: Graph,
        device: _native.Device,
        loss: Loss,
        seed: int,
        frozen: Collection[Variable] = (),
        input_gradient: bool = False,
    ) -> None:
        self.graph, self.device, self.loss, self.seed = graph, device, loss, seed
        multiples = device.channel_multiple, device.input_channel_multiple
        traits = Traits(
            device.activation_type, *multiples, device.fuses_pool, device.is_host, device.threads, device.bf16
        )
        self.layout = graph.layout(traits, frozen, input_gradient)
        self.store = Store(device, self.layout)
        self.lock = threading.RLock()
        self.step = 0  # Training steps so far; keys all randomness.
        self.optimizer_kind = ""  # Whose state the flat buffers hold.
        self.updates = 0  # By that optimiser.

        values = [*(node.y for node in reversed(graph.nodes)), graph.input]
        sizes = (value.h * value.w * self.layout.channels(value) for value in values)
        self._widest = dict(zip(values, accumulate(sizes, max), strict=True))
        self._steps: OrderedDict[Task, Step] = OrderedDict()
        self._derived: dict[str, Derived] = {}
        self._shared: dict[str, _native.Buffer] = {}

        needed, free = self.store.nbytes("parameters") * 3 // 2, device.free_memory()
        if needed > free:  # With the bf16 mirror, or on the host the arrays on their way in.
            raise OutOfMemoryError(
                f"the network's parameters need {format_bytes(needed)}, and {format_bytes(free)} is free; "
                "make it smaller"
            )
        self._shared.update((space, device.allocate(4 * self.layout.channels(graph.input))) for space in INPUT_SPACES)
        self.normalize_input(None)

    def normalize_input(self, normalization: Normalization | None) -> None:
        """Have the programs apply it. None is the identity."""
        x = self.graph.input
        normalization = normalization or Normalization.identity(x.c)
        for space, array in zip(INPUT_SPACES, (normalization.scale, normalization.shift), strict=True):
            tensors.write(self._shared[space].view(0, "f32", (1, 1, 1, self.layout.channels(x))), array)

    def use_optimizer(self, optimizer: UpdateRule) -> None:
        """Momentum carries over from call to call, until an optimiser of another kind takes over."""
        if not self.layout.trained:
            raise InputError("the network has nothing to train: it has no weights, or all of them are frozen")
        if optimizer.kind != self.optimizer_kind:
            for space in optimizer.state:
                self.store.clear(space)
            self.optimizer_kind, self.updates = optimizer.kind, 0

    def widest(self, start: Value | None) -> int:
        """The elements in one sample's largest tensor, from that value of the graph on."""
        return self._widest[start or self.graph.input]

    def plan(self, task: Task) -> Plan:
        return Plan(self.graph, self.layout, self.loss.emit, self.seed, task)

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
        if (elements := task.rows * self.widest(task.start)) > INT32_MAX:
            raise self._too_large(task, f"a tensor of {elements:,} elements, and the limit is {INT32_MAX:,}")
        plan = self.plan(task)
        # The host promises memory that it does not have, so an allocation that succeeds proves nothing.
        needed = f"{format_bytes(self._bytes_needed(plan, given))} more memory"
        if not self.fits(plan, given):
            raise self._too_large(task, f"{needed}, and {format_bytes(self.device.free_memory())} is free")
        step = self._try(plan, given)
        if isinstance(step, str):
            raise self._too_large(task, f"over {needed} ({step})")
        return step

    def fits(self, plan: Plan, given: Collection[str] = (), share: float = 0.95) -> bool:
        """Whether it needs at most this share of the free memory. Kernels need some for their own scratch."""
        return self._bytes_needed(plan, given) <= share * self.device.free_memory()

    def _bytes_needed(self, plan: Plan, given: Collection[str]) -> int:
        """What compiling this plan would add."""
        held = {*given, *self.store.buffers, *self._shared}
        total = sum(self._size(ref) for space, ref in plan.spaces.items() if space not in held)
        return total + max(plan.arena_bytes - (self._shared[ARENA].nbytes if ARENA in held else 0), 0)

    def _size(self, ref: Ref) -> int:
        """Of the buffer that holds it."""
        return self.store.nbytes(ref.space) if ref.space in FLAT_SPACES else ref.nbytes

    def _try(self, plan: Plan, given: Mapping[str, _native.Buffer]) -> Step | str:
        """The step, or why there was no memory for it: an exception's traceback would keep the buffers alive."""
        try:
            buffers = {space: given.get(space) or self._buffer(ref) for space, ref in plan.spaces.items()}
            derived = [self._derive(ref, buffers[ref.space], recipe) for ref, recipe in plan.recipes.items()]
            return self._bind(plan, {**buffers, ARENA: self._arena(plan.arena_bytes)}, derived)
        except MemoryError as error:
            self._drop_arena()
            return str(error)

    def _bind(self, plan: Plan, buffers: Mapping[str, _native.Buffer], derived: list[Derived]) -> Step:
        return Step(self.device, self.store, plan, buffers, derived)

    def release_programs(self) -> None:
        """Free the cached programs, with their packed and folded weights, when they will not be needed again."""
        self._drop_arena()
        while self._derived:
            del self._shared[self._derived.popitem()[0]]

    def _derive(self, ref: Ref, buffer: _native.Buffer, recipe: Recipe) -> Derived:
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

    def _too_large(self, task: Task, needed: str) -> OutOfMemoryError:
        """Names the largest smaller power of two that leaves room, and that has been seen to compile."""
        below = min(task.rows - 1, INT32_MAX // self.widest(task.start))
        rows = 2 ** (below.bit_length() - 1) if below else 0
        share = 0.7 if self.device.is_host else 0.4  # A GPU's scratch is not in the plan, and can match the arena.
        while rows:
            plan = self.plan(replace(task, rows=rows, batches=1, samples=0))
            if self.fits(plan, share=share) and isinstance(self._try(plan, {}), Step):
                self._drop_arena()
                break
            rows //= 2
        advice = f"a batch size of {rows:,} fits" if rows else "not even one sample fits, so make the network smaller"
        return OutOfMemoryError(f"a batch of {task.rows:,} needs {needed}; {advice}")
