"""Writes a model as ONNX. Each node adds its own form; here are the two ends of the graph, and the file."""

import json
from collections.abc import Sequence

import numpy as np

from minidnn.engine.model import Model
from minidnn.errors import InputError, MinidnnError
from minidnn.nn.preprocessing import ImageFit, Normalization
from minidnn.plan.exporter import Exporter
from minidnn.plan.graph import Graph
from minidnn.util.files import StrPath, write_atomically
from minidnn.util.tensors import format_bytes

try:
    import onnx
except ImportError:
    raise MinidnnError("exporting needs the extra minidnn[onnx]; run: pip install onnx") from None

OPSET, IR_VERSION = 17, 8  # ONNX 1.12, which runtimes have read since 2022.
MAX_BYTES = 2**31 - 2**24  # A protobuf message's limit, less room for the graph.
FLOAT, DOUBLE = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE


def export(model: Model, path: StrPath) -> None:
    graph = model.graph
    size = 4 * sum(variable.size for variable in graph.variables.values())
    if size > MAX_BYTES:
        raise InputError(f"the weights take {format_bytes(size)}, and an ONNX file holds {format_bytes(MAX_BYTES)}")
    with model.lock:
        out, preprocessing, card = Exporter(model.state()), model.preprocessing, model.card

    x = _input(out, graph, preprocessing.inputs)
    y = _answers(out, model, x)
    if card.flip_average and graph.input.w > 1:
        y = out.op("Mul", out.op("Add", y, _answers(out, model, _mirrored(out, graph, x))), 0.5)
    if scale := preprocessing.targets:
        y = out.op("Add", out.op("Mul", y, scale.std[None]), -scale.shift[None] * scale.std)
        if scale.origin is not None:
            y = out.op("Add", out.op("Cast", y, to=DOUBLE), out.constant(scale.origin, dtype=np.float64))

    result = model.loss.answer_name
    nodes = [onnx.helper.make_node(n.kind, n.inputs, [n.output], n.output, **n.attributes) for n in out.nodes]
    nodes.append(onnx.helper.make_node("Identity", [y], [result]))
    inputs = [_end("input", preprocessing.inputs, model.blueprint.input_shape)]
    outputs = [_end(result, preprocessing.targets, [model.outputs])]
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in out.constants.items()]
    file = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, "minidnn", inputs, outputs, constants),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="minidnn",
    )
    metadata = {
        "class_names": card.class_names and json.dumps(card.class_names),
        "resize": preprocessing.fit_name,
        "image_fit": isinstance(preprocessing.fit, ImageFit) and json.dumps(preprocessing.fit.to_fields()),
        "source": card.source and json.dumps(card.source),
    }
    onnx.helper.set_model_props(file, {key: str(value) for key, value in metadata.items() if value})
    write_atomically(path, file.SerializeToString())


def _end(name: str, normalization: Normalization | None, shape: Sequence[int]) -> onnx.ValueInfoProto:
    needs_double = normalization is not None and normalization.origin is not None
    return onnx.helper.make_tensor_value_info(name, DOUBLE if needs_double else FLOAT, ["batch", *shape])


def _input(out: Exporter, graph: Graph, normalization: Normalization | None) -> str:
    x = "input"
    if normalization and normalization.origin is not None:
        x = out.op("Cast", out.op("Sub", x, out.constant(normalization.origin, dtype=np.float64)), to=FLOAT)
    if not graph.input.flat:
        x = out.op("Transpose", x, perm=[0, 3, 1, 2])
    if normalization:  # OpenCV 4.6 cannot broadcast a Mul or an Add here, and this is the same.
        zeros = np.zeros(graph.input.c)
        x = out.op("BatchNormalization", x, normalization.scale, normalization.shift, zeros, zeros + 0.5, epsilon=0.5)
    return x


def _mirrored(out: Exporter, graph: Graph, x: str) -> str:
    """Columns become channels, which a 1x1 convolution reverses: OpenCV 4.6 has no Gather, or Slice that steps back."""
    reversal = np.eye(graph.input.w)[::-1, :, None, None]
    columns = out.op("Conv", out.op("Transpose", x, perm=[0, 3, 2, 1]), reversal, kernel_shape=[1, 1])
    return out.op("Transpose", columns, perm=[0, 3, 2, 1])


def _answers(out: Exporter, model: Model, x: str) -> str:
    graph = model.graph
    out.names[graph.input] = x
    for node in graph.nodes:
        out.layer = node.label
        y = node.export(out)
        if node.addend:
            y = out.op("Add", y, out.read(node.addend, node.y.flat))
        out.names[node.y] = node.activation.export(out.op, y) if node.activation else y
    out.layer = model.loss.answer_name
    y = out.read(graph.output, flat=True)
    if model.card.temperature != 1:
        y = out.op("Mul", y, 1 / model.card.temperature)
    return out.op(model.loss.answer_operator, y) if model.loss.answer_operator else y
