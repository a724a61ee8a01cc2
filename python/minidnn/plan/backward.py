"""The order of the backward pass, and where each sum of gradients and each activation's derivative is applied."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from minidnn.plan.emitter import Emitter, Fields, Ref
from minidnn.plan.node import Node, Output
from minidnn.plan.values import Value


class Backward:
    """Each reader of a value adds its part of the gradient to the parts before it, in its op's epilogue.

    The last reader to do so also applies the derivative of the activation that made the value. Unfused, that is
    left to an op of its own, so that `gradients` holds the gradient at each node's output.
    """

    def __init__(
        self,
        emit: Emitter,
        values: Mapping[Value, Ref],
        slopes: Mapping[Value, Fields],
        wanted: Collection[Value],
        fused: bool,
    ) -> None:
        self.gradients: dict[Value, Ref] = {}
        self._emit, self._values, self._slopes, self._wanted, self._fused = emit, values, slopes, wanted, fused
        self._waiting: Counter[Value] = Counter()

    def run(self, nodes: Sequence[Node], output: Value, gradient: Ref) -> None:
        self._waiting.update([output, *(value for node in nodes for value in node.inputs)])
        self._pass_on(gradient, output)
        for node in reversed(nodes):
            if node.y not in self._wanted:
                continue
            self._emit.layer = node.label
            dy = self.gradients[node.y]
            if not self._fused:
                dy = self._apply(self._slopes.get(node.y, {}), dy, node.y)
            if node.addend:
                self._pass_on(dy, node.addend)
            if node.is_bare:
                self._pass_on(dy, node.x)
            elif node.is_view:
                self._pass_on(dy.reshaped(self._values[node.x].shape), node.x)
            else:
                gradients = [self._output(value) for value in node.operands]
                if any(gradient.tensor for gradient in gradients) or self._emit.gradient(node.trained):
                    node.backward(self._emit, [self._values[value] for value in node.operands], dy, gradients)

    def _output(self, value: Value) -> Output:
        """Where the next reader puts the value's gradient."""
        if value not in self._wanted:
            return Output(None, {})
        epilogue = self._epilogue(value)
        self.gradients[value] = self._emit.temporary(value)
        return Output(self.gradients[value], epilogue)

    def _epilogue(self, value: Value) -> Fields:
        """What the next reader must do to its part of the value's gradient."""
        self._waiting[value] -= 1
        epilogue = {"addend": self.gradients[value]} if value in self.gradients else {}
        if self._fused and not self._waiting[value]:
            epilogue.update(self._slopes.get(value, {}))
        return epilogue

    def _pass_on(self, part: Ref, value: Value) -> None:
        """Add a part that is already in memory, with no op at all where possible."""
        if value in self._wanted:
            self.gradients[value] = self._apply(self._epilogue(value), part, value)

    def _apply(self, epilogue: Fields, part: Ref, value: Value) -> Ref:
        if not epilogue:
            return part
        result = self._emit.temporary(value)
        self._emit.op("PointwiseBackward", dy=part, epilogue=epilogue, dx=result)
        return result
