"""The windows that convolutions and pools slide over their input."""

from typing import Annotated, Any, Literal, NamedTuple

from minidnn.plan.values import Value
from minidnn.util.specs import SpecError, refuse, whole

MAX_EXTENT = 2**15  # Of a window, a stride or padding.


def _padding(name: str, value: Any) -> Any:
    if isinstance(value, str) and value != "same":
        raise refuse(name, "a whole number or 'same'", value)
    return value if isinstance(value, str) else whole(0, MAX_EXTENT)(name, value)


Extent = Annotated[int, whole(1, MAX_EXTENT)]
Padding = Annotated[int | Literal["same"], _padding]


class Window(NamedTuple):
    h: int
    w: int
    stride: int = 1
    top: int = 0
    left: int = 0

    def onnx_attributes(self, x: Value, y: Value) -> dict[str, list[int]]:
        bottom = max((y.h - 1) * self.stride + self.h - self.top - x.h, 0)
        right = max((y.w - 1) * self.stride + self.w - self.left - x.w, 0)
        pads = [self.top, self.left, bottom, right]
        return {"kernel_shape": [self.h, self.w], "strides": [self.stride] * 2, "pads": pads}


def slide(x: Value, size: int, stride: int, padding: int | str, what: str) -> tuple[Window, int, int]:
    """A square window over x, and the output's height and width."""
    if isinstance(padding, str):
        h, w = -(-x.h // stride), -(-x.w // stride)
        top, left = (max((out - 1) * stride + size - extent, 0) // 2 for out, extent in ((h, x.h), (w, x.w)))
        return Window(size, size, stride, top, left), h, w
    if min(x.h, x.w) + 2 * padding < size:
        raise SpecError(
            f"its input is {x.h}x{x.w}, smaller than the {size}x{size} {what}; add padding or remove a pooling layer"
        )
    h, w = ((extent + 2 * padding - size) // stride + 1 for extent in (x.h, x.w))
    return Window(size, size, stride, padding, padding), h, w


def cover(x: Value) -> Window:
    """The window that takes in all of x."""
    if max(x.h, x.w) > MAX_EXTENT:
        raise SpecError(f"its input is {x.h}x{x.w}, and it can cover at most {MAX_EXTENT:,} pixels each way")
    return Window(x.h, x.w)
