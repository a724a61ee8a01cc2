"""Writes a network as ONNX. Inside the graph, images are channels-first, as ONNX's operators require."""

import json
from functools import singledispatch
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn import parallel
from minidnn.errors import InputError, MinidnnError
from minidnn.plan.graph import Value, Variable
from minidnn.plan.nodes import Convolution, Node, Normalization, Pointwise, Pooling, Window
from minidnn.util.files import StrPath, write_atomically
from minidnn.util.tensors import format_bytes

try:
    import onnx
except ImportError:
    raise MinidnnError("exporting needs the extra minidnn[onnx]; run: pip install onnx") from None

if TYPE_CHECKING:
    from minidnn.network import Network

OPSET, IR_VERSION = 17, 8  # ONNX 1.12, which runtimes have read since 2022.
MAX_BYTES = 2**31 - 2**24  # A protobuf message's limit, less room for the graph.


class Exporter:
    """Collects ONNX nodes. A value is held as [n, c] if it is flat, and as [n, c, h, w] if not."""

    def __init__(self, variables: dict[str, NDArray[np.float32]]) -> None:
        self.variables = variables
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.names: dict[Value, str] = {}
        self.layer = "input"

    def op(self, kind: str, /, *inputs: str | ArrayLike, **attributes: Any) -> str:
        """Add a node, and return its output's name. An input that is not a name becomes a constant."""
        name = f"{self.layer}/{kind}{len(self.nodes)}"
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.nodes.append(onnx.helper.make_node(kind, names, [name], name, **attributes))
        return name

    def constant(self, value: ArrayLike, name: str = "") -> str:
        array = np.asarray(value)
        array = array.astype(np.int64 if array.dtype.kind == "i" else np.float32)
        name = name or f"{self.layer}/constant{len(self.constants)}"
        self.constants.append(onnx.numpy_helper.from_array(array, name))
        return name

    def variable(self, variable: Variable) -> str:
        return self.constant(self.variables[variable.name], variable.name)

    def read(self, value: Value, flat: bool) -> str:
        name = self.names[value]
        if flat == value.flat:
            return name
        return self.op("Flatten", name) if flat else self.op("Unsqueeze", name, [2, 3])


def _geometry(window: Window, x: Value, y: Value) -> dict[str, list[int]]:
    bottom = max((y.h - 1) * window.stride + window.h - window.top - x.h, 0)
    right = max((y.w - 1) * window.stride + window.w - window.left - x.w, 0)
    pads = [window.top, window.left, bottom, right]
    return {"kernel_shape": [window.h, window.w], "strides": [window.stride] * 2, "pads": pads}


@singledispatch
def export_node(node: Node, out: Exporter) -> str:
    """Add an unfused node as it runs in inference, and return its output's name."""
    raise NotImplementedError(f"{type(node).__name__} has no ONNX form")


@export_node.register
def _(node: Convolution, out: Exporter) -> str:
    weight = out.variables[node.weight.name].reshape(node.weight.block).transpose(3, 2, 0, 1)
    operands = [out.constant(weight.reshape(node.y.c, -1) if node.y.flat else weight, node.weight.name)]
    operands += [out.variable(node.bias)] if node.bias else []
    if node.y.flat:
        return out.op("Gemm", out.read(node.x, flat=True), *operands, transB=1)
    return out.op("Conv", out.read(node.x, flat=False), *operands, **_geometry(node.window, node.x, node.y))


@export_node.register
def _(node: Pooling, out: Exporter) -> str:
    kind, x = "AveragePool" if node.average else "MaxPool", out.read(node.x, flat=False)
    if node.y.flat:
        return out.op("Flatten", out.op(f"Global{kind}", x))
    return out.op(kind, x, **_geometry(node.window, node.x, node.y))


@export_node.register
def _(node: Normalization, out: Exporter) -> str:
    norm = node.norm
    operands = map(out.variable, (norm.gamma, norm.beta, norm.mean, norm.variance))
    return out.op("BatchNormalization", out.names[node.x], *operands, epsilon=norm.epsilon)


@export_node.register
def _(node: Pointwise, out: Exporter) -> str:
    y = out.read(node.x, node.y.flat)
    if node.addend:
        y = out.op("Add", y, out.read(node.addend, node.y.flat))
    return node.activation.export(out.op, y) if node.activation else y


def export(net: "Network", path: StrPath) -> None:
    if not parallel.world().is_root:
        return
    graph = net.graph
    size = 4 * sum(variable.size for variable in graph.variables.values())
    if size > MAX_BYTES:
        raise InputError(f"the weights take {format_bytes(size)}, and an ONNX file holds {format_bytes(MAX_BYTES)}")
    with net.engine.lock:
        out, normalization = Exporter(net.engine.store.read(graph.variables.values())), net.normalization

    x, flips = "input", net.flip_average and not graph.input.flat
    if normalization:
        x = out.op("Add", out.op("Mul", x, normalization.scale), normalization.shift)
    if flips:  # The mirror images follow the images, as a batch twice the size.
        x = out.op("Concat", x, out.op("Gather", x, np.arange(graph.input.w)[::-1], axis=2), axis=0)
    out.names[graph.input] = x if graph.input.flat else out.op("Transpose", x, perm=[0, 3, 1, 2])
    for node in graph.nodes:
        out.layer = node.label
        out.names[node.y] = export_node(node, out)

    out.layer = result = "output" if net.loss == "mse" else "probabilities"
    y = out.read(graph.output, flat=True)
    if net.loss != "mse":
        y = out.op("Softmax", y)
    if flips:
        y = out.op("ReduceMean", out.op("Reshape", y, [2, -1, net.outputs]), axes=[0], keepdims=0)
    out.nodes.append(onnx.helper.make_node("Identity", [y], [result]))

    ends = [
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])]
        for name, shape in (("input", net.input_shape), (result, [net.outputs]))
    ]
    model = onnx.helper.make_model(
        onnx.helper.make_graph(out.nodes, "minidnn", ends[0], ends[1], out.constants),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="minidnn",
    )
    metadata = {"class_names": net.class_names and json.dumps(net.class_names), "resize": net.resize}
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items() if value})
    write_atomically(path, model.SerializeToString())
