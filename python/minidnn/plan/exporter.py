"""What nodes write their ONNX form to. formats/export.py makes a file of it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from minidnn.plan.values import Value, Variable


class OnnxNode(NamedTuple):
    kind: str
    inputs: list[str]
    output: str
    attributes: dict[str, Any]


class Exporter:
    """A value is held as [n, c] if it is flat and, as ONNX's operators require, as [n, c, h, w] if not."""

    def __init__(self, variables: Mapping[str, NDArray[np.float32]]) -> None:
        self.variables = variables
        self.nodes: list[OnnxNode] = []
        self.constants: dict[str, NDArray[Any]] = {}
        self.names: dict[Value, str] = {}
        self.layer = "input"

    def op(self, kind: str, /, *inputs: str | ArrayLike, **attributes: Any) -> str:
        """Add a node, and return its output's name. An input that is not a name becomes a constant."""
        output = f"{self.layer}/{kind}{len(self.nodes)}"
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.nodes.append(OnnxNode(kind, names, output, attributes))
        return output

    def constant(self, value: ArrayLike, name: str = "", dtype: DTypeLike = np.float32) -> str:
        """Whole numbers become int64, and others `dtype`."""
        array = np.asarray(value)
        name = name or f"{self.layer}/constant{len(self.constants)}"
        self.constants[name] = array.astype(np.int64 if array.dtype.kind == "i" else dtype, copy=False)
        return name

    def variable(self, variable: Variable) -> str:
        return self.constant(self.variables[variable.name], variable.name)

    def read(self, value: Value, flat: bool) -> str:
        """The value's name, as a vector or as an image."""
        name = self.names[value]
        if flat == value.flat:
            return name
        return self.op("Flatten", name) if flat else self.op("Unsqueeze", name, [2, 3])
