"""A whole program, from gathering a batch to updating the weights, as a list of ops."""

from minidnn.plan import arena, fusion, slicing, thrift
from minidnn.plan.backward import Backward
from minidnn.plan.emitter import ARENA, Emitter, Fields, Ref, refs_in
from minidnn.plan.graph import Graph
from minidnn.plan.layout import Layout
from minidnn.plan.node import Node, Output
from minidnn.plan.task import Objective, Task, UpdateRule
from minidnn.plan.values import Value
from minidnn.util.tensors import DType, nbytes


class Plan:
    """The ops of a task, with the arena packed. A rank with no rows of a batch only updates."""

    def __init__(self, graph: Graph, layout: Layout, objective: Objective, seed: int, task: Task) -> None:
        self.task = task
        self.values: dict[Value, Ref] = {}
        self.gradients: dict[Value, Ref] = {}
        self.slices = [range(task.rows)]
        self.start, self.output = task.start or graph.input, task.output or graph.output
        self._graph, self._layout, self._objective, self._mode = graph, layout, objective, task.mode
        learns = self._mode.batch_statistics
        self._emit = emit = Emitter(layout, task.rows, seed, task.first, steady=not learns, learns=learns)
        self._batch = {"clock": emit.clock, "order": Ref("order", "i32", (task.batches, 1, 1, task.rows))}

        if task.rows:
            self._compute()
        if task.optimizer:
            self._update(task.optimizer)

        self.ops, self.recipes = emit.ops, emit.recipes
        self.arena_bytes = arena.pack(self.ops, [ref.owner for ref in self._results()], not layout.traits.is_host)
        # The tensors that have a buffer to themselves, by its name; for the flat buffers, any one of their views.
        self.spaces = {ref.space: ref for op in self.ops for ref in refs_in(op.fields) if ref.space != ARENA}

    def _results(self) -> list[Ref]:
        """The tensors that the host may read once the program has run."""
        if self.task.goal == "trace":
            return [*self.values.values(), *self.gradients.values()]
        if self.task.given_gradient:
            watched = (refs[value] for value in self.task.watched for refs in (self.values, self.gradients))
            return [self.values[self.output], self.gradients[self.start], *watched]
        return [self.values[self.output]] if self.task.goal == "output" else []

    def _compute(self) -> None:
        task, layout, emit, mode = self.task, self._layout, self._emit, self._mode
        fused = task.goal not in ("trace", "sensitivity")
        nodes = [node.in_mode(mode, layout) for node in fusion.between(self._graph.nodes, self.start, self.output)]
        if fused:
            nodes = fusion.fuse(nodes, mode, layout)

        wanted = {self.start} if task.given_gradient else set()  # The values that need a gradient.
        for node in nodes if mode.backward else ():
            if not fused or emit.gradient(node.trained) or not wanted.isdisjoint(node.inputs):
                wanted.add(node.y)

        self._gather_batch()
        gathered = len(emit.ops)
        slopes = self._forward(nodes, wanted)
        if not mode.backward:
            return
        emit.layer, emit.phase = "loss", "loss"
        gradient = self._given_gradient() if task.given_gradient else self._measure_loss(self.values[self.output])
        self._backward(nodes, slopes, wanted, fused, gradient)

        if not (fused and layout.traits.is_host) or task.watched:
            return
        if any(op.name == "BatchNormForward" for op in emit.ops):
            emit.ops = thrift.rewrite(emit.ops, layout.traits.is_fast)
        elif not task.given_gradient:
            self.slices = slicing.slices(task.rows, emit.ops, layout)
            if len(self.slices) > 1:
                del emit.ops[gathered:]
                self._compute_in_slices(nodes, wanted)

    def _compute_in_slices(self, nodes: list[Node], wanted: set[Value]) -> None:
        """The loss takes the whole batch each time, since mixup pairs its rows. The last time its log is right."""
        task, emit, sums = self.task, self._emit, slicing.GradientSums()
        inputs, outputs = self.values[self.start], emit.temporary(self.output)
        for rows in self.slices:
            emit.rows, emit.first = len(rows), task.first + rows.start
            self.values[self.start] = inputs.rows(rows)
            slopes = self._forward(nodes, wanted)
            emit.layer, emit.phase, emit.first = "loss", "loss", task.first
            emit.op("PointwiseForward", x=self.values[self.output], y=outputs.rows(rows))
            gradient, start = self._measure_loss(outputs).rows(rows), len(emit.ops)
            emit.first += rows.start
            self._backward(nodes, slopes, wanted, True, gradient)
            emit.ops[start:] = sums.add(emit.ops[start:], rows.stop == task.rows)

    def _backward(
        self, nodes: list[Node], slopes: dict[Value, Fields], wanted: set[Value], fused: bool, gradient: Ref
    ) -> None:
        self._emit.phase = "backward"
        backward = Backward(self._emit, self.values, slopes, wanted, fused)
        backward.run(nodes, self.output, gradient)
        self.gradients = backward.gradients

    def _gather_batch(self) -> None:
        task, emit, x = self.task, self._emit, self.start
        emit.layer = "input"
        fields: Fields = {
            "augment": {"flip": float(task.mirrored)},
            "predicts": task.goal == "output" and not self._mode.backward,
        }
        if task.augment:
            fields = {"augment": task.augment.op_fields(), "stream": emit.stream(0)}
        if x is self._graph.input:
            per_channel = (1, 1, 1, self._layout.channels(x))
            fields |= {"scale": Ref("input scale", "f32", per_channel), "shift": Ref("input shift", "f32", per_channel)}
        source = Ref("source", task.source_type, (task.table_rows, x.h, x.w, task.source_channels))
        self.values[x] = self._gather(source, x, fields)

    def _given_gradient(self) -> Ref:
        y = self.output
        return self._gather(Ref("output gradient", "f32", (self.task.table_rows, y.h, y.w, y.c)), y, {})

    def _gather(self, source: Ref, value: Value, fields: Fields) -> Ref:
        emit, y = self._emit, self._emit.temporary(value)
        if "scale" not in fields:
            fields |= {"scale": emit.constant(value.c, 1.0), "shift": emit.constant(value.c, 0.0)}
        emit.op("Gather", source=source, batch=self._batch, channels=value.c, y=y, **fields)
        return y

    def _forward(self, nodes: list[Node], wanted: set[Value]) -> dict[Value, Fields]:
        """Returns, for each activated value, the epilogue that applies its derivative."""
        emit = self._emit
        emit.phase = "forward"
        slopes: dict[Value, Fields] = {}
        for node in nodes:
            emit.layer = node.label
            y = emit.temporary(node.y, "f32" if node is nodes[-1] and node.writes_fp32 else None)
            if node.is_view:
                self.values[node.y] = self.values[node.x].reshaped(y.shape)
                continue
            self.values[node.y] = y
            epilogue: Fields = {"addend": self.values[node.addend]} if node.addend else {}
            if function := node.activation:
                named = function.fields(emit)
                epilogue |= named
                if node.y in wanted and not node.applies_own_slope(self._layout):
                    if not function.slope_from_output:
                        epilogue["pre"] = emit.temporary(node.y)
                    slopes[node.y] = {**named, "at": epilogue.get("pre", y)}
            inputs = [self.values[value] for value in node.operands]
            node.forward(emit, inputs, Output(y, epilogue), node.y in wanted)
        return slopes

    def _measure_loss(self, outputs: Ref) -> Ref:
        task, gradient = self.task, Ref(ARENA, self._layout.traits.activation_type, outputs.shape)
        common: Fields = {
            "batch": self._batch,
            "scale": 1 / (task.global_rows or task.rows),
            "gradient": gradient,
            "log": Ref("log", "f32", (task.steps, 1, 1, 2)),
        }
        if task.augment and (mixup := task.augment.op_fields()["mixup"]):
            common |= {"mixup": mixup, "stream": self._emit.stream(0)}
        self._objective(self._emit, task, outputs, self.output.c, common)
        return gradient

    def _update(self, optimizer: UpdateRule) -> None:
        task, layout, emit = self.task, self._layout, self._emit

        def flat(space: str, part: range, dtype: DType = "f32") -> Ref:
            return Ref(space, dtype, (1, 1, 1, len(part)), nbytes(dtype, [part.start]))

        emit.layer, squares = optimizer.kind, Ref("gradient squares", "f32", (1, 1, 1, 1))
        if optimizer.clip or task.checked:
            emit.phase = "backward" if task.checked else "update"
            emit.op("SumOfSquares", x=flat("gradients", range(layout.trained)), sum=squares)
        emit.phase = "update"
        for part, factor in layout.stretches(task.rate_factors):
            emit.op(
                "Update",
                gradient=flat("gradients", part),
                clock=emit.clock,
                rates=Ref("rates", "f32", (task.steps, 1, 1, 4)),
                rate_factor=factor,
                decayed=len(range(part.start, min(part.stop, layout.decayed))),
                sum_of_squares=squares if optimizer.clip else None,
                max_norm=optimizer.clip,
                parameters=flat("parameters", part),
                average=flat("average", part) if task.averaged else None,
                mirror=flat("mirror", part, "bf16") if layout.traits.activation_type == "bf16" else None,
                **{name: flat(name, part) for name in optimizer.state},
                **optimizer.op_fields(),
            )
        emit.op("Advance", clock=emit.clock)
