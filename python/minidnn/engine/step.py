"""A plan bound to memory and compiled, and the tables that feed it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn import _native
from minidnn.engine.store import Store
from minidnn.plan.emitter import PlannedOp, Recipe, Ref
from minidnn.plan.program import Plan
from minidnn.plan.values import Value
from minidnn.util import tensors
from minidnn.util.specs import INT32_MAX


@dataclass
class Derived:
    """A tensor that the host computes from the variables, such as a filter with a batch normalisation folded in."""

    tensor: _native.Tensor
    recipe: Recipe
    version: int = -1


class Step:
    def __init__(
        self,
        device: _native.Device,
        store: Store,
        plan: Plan,
        buffers: Mapping[str, _native.Buffer],
        derived: Sequence[Derived],
    ) -> None:
        self.plan, self.buffers, self.task = plan, buffers, plan.task
        self._device, self._store, self._derived = device, store, derived
        self._tables = {space: self._tensor(ref) for space, ref in plan.spaces.items()}

        # Where something must happen between the gradients and the update, that is a program of its own.
        task = plan.task
        apart = [op for op in plan.ops if op.phase == "update"] if task.global_rows or task.checked else []
        together = plan.ops[: len(plan.ops) - len(apart)]
        self.program = self._main_program(together or apart)
        self._update = self._compile(apart) if apart and together else None
        if task.rows:
            self.write("order", np.arange(task.batches * task.rows, dtype=np.int32) % task.table_rows)

    def write(self, table: str, array: NDArray[Any]) -> None:
        """Fill a table's leading rows from a contiguous array of its type."""
        tensor = self._tables[table]
        if array.nbytes != tensor.nbytes:
            row = tensor.shape[1:]
            tensor = self.buffers[table].view(0, tensor.dtype, (array.size // math.prod(row), *row))
        tensor.write(array)

    def read(self, table: str) -> NDArray[Any]:
        return self._tables[table].read()

    def log(self) -> NDArray[np.float32]:
        """A row a step: the sum of the losses, and the count of right answers."""
        return self.read("log").reshape(-1, 2)

    def value(self, value: Value, rows: int | None = None) -> NDArray[np.float32]:
        """One that the plan keeps, until any program runs again. With `rows`, for at most that many samples."""
        return self._fetch(self.plan.values[value], value, rows)

    def gradient(self, value: Value) -> NDArray[np.float32]:
        return self._fetch(self.plan.gradients[value], value, None)

    def start_at(self, step: int, rates: NDArray[np.float32]) -> None:
        """Set the clock, and the rates of the steps to come."""
        self.write("clock", np.array([step & INT32_MAX, 0], np.int32))
        self.write("rates", rates)

    def run(self, times: int = 1, before_update: Callable[[], None] | None = None) -> None:
        """`before_update` is for a task that is checked or shared among ranks. If it raises, there is no update."""
        store = self._store
        for derived in self._derived:
            if derived.version != store.version:
                tensors.write(derived.tensor, derived.recipe(store.block))
        store.version += self.task.goal in ("train", "statistics")
        for derived in self._derived:  # A program that changes variables derives from the others only.
            derived.version = store.version
        if before_update is None:
            self._compute(times)
            return
        for _ in range(times):
            if self._update:
                self._compute(1)
            else:
                store.clear("gradients")
            before_update()
            (self._update or self.program).run()

    def _main_program(self, ops: list[PlannedOp]) -> _native.Program:
        return self._compile(ops)

    def _compute(self, times: int) -> None:
        self.program.run(times)

    def _fetch(self, ref: Ref, value: Value, rows: int | None) -> NDArray[np.float32]:
        if rows and rows < ref.shape[0]:
            ref = replace(ref, shape=(rows, *ref.shape[1:]))
        return tensors.read(self._tensor(ref))[..., : value.c].reshape(-1, *value.shape)

    def _tensor(self, ref: Ref) -> _native.Tensor:
        return self.buffers[ref.space].view(ref.address, ref.dtype, ref.shape)

    def _compile(self, ops: Sequence[PlannedOp]) -> _native.Program:
        return self._device.compile([_native.op(op.name, **self._bind(op.fields)) for op in ops])

    def _bind(self, field: Any) -> Any:
        if isinstance(field, Ref):
            return self._tensor(field)
        return {name: self._bind(value) for name, value in field.items()} if type(field) is dict else field


class HostLossStep(Step):
    """A step whose loss the host works out, between the two passes. Its batches come in the order of its tables."""

    def __init__(self, *arguments: Any, loss: Callable[[NDArray[Any], NDArray[Any]], tuple[Any, Any]]) -> None:
        self._loss, self._cursor = loss, 0
        super().__init__(*arguments)
        self._log = np.zeros((self.task.steps, 2), np.float32)

    def write(self, table: str, array: NDArray[Any]) -> None:
        if table == "targets":
            self._targets = array.reshape(-1, self.task.rows, *array.shape[1:])
        else:
            super().write(table, array)

    def log(self) -> NDArray[np.float32]:
        return self._log

    def start_at(self, step: int, rates: NDArray[np.float32]) -> None:
        super().start_at(step, rates)
        self._cursor = 0

    def _main_program(self, ops: list[PlannedOp]) -> _native.Program:
        forward = [op for op in ops if op.phase in ("input", "forward")]
        self._forward = self._compile(forward)
        return self._compile(ops[len(forward) :])

    def _compute(self, times: int) -> None:
        for _ in range(times):
            self._forward.run()
            outputs = self.value(self.plan.output).reshape(self.task.rows, -1)
            with np.errstate(invalid="ignore", over="ignore"):  # The caller reports a loss that is not finite.
                row, gradient = self._loss(outputs, self._targets[self._cursor % self.task.batches])
                self._log[self._cursor % self.task.steps] = row
                self.write("output gradient", np.ascontiguousarray(gradient, np.float32))
            self.program.run()
            self._cursor += 1
