"""Model files: safetensors, with a JSON header in the metadata. docs/model-format.md describes them."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from minidnn import parallel
from minidnn.engine.samples import finite_range
from minidnn.errors import DivergenceError, InputError
from minidnn.nn.preprocessing import InputNormalization
from minidnn.util import specs
from minidnn.util.files import StrPath, write_atomically

if TYPE_CHECKING:
    from minidnn.network import Network

FORMAT = 1
METADATA_KEY = "minidnn"
BEST = "best.safetensors"


@dataclass
class ModelFile:
    """A tensor's name is `group/name`, and the model's own variables have no group."""

    header: dict[str, Any]
    tensors: dict[str, NDArray[np.float32]]

    def group(self, group: str) -> dict[str, NDArray[np.float32]]:
        parts = ((name.rpartition("/"), array) for name, array in self.tensors.items())
        return {name: array for (prefix, _, name), array in parts if prefix == group}

    def add(self, group: str, arrays: Mapping[str, NDArray[np.float32]]) -> None:
        self.tensors.update((f"{group}/{name}", array) for name, array in arrays.items())

    def checksum(self) -> int:
        """Safetensors checks only its own structure, and a changed weight would give wrong answers in silence."""
        checksum = zlib.crc32(json.dumps(self.header, sort_keys=True).encode())
        for name in sorted(self.tensors):
            checksum = zlib.crc32(self.tensors[name].data, zlib.crc32(name.encode(), checksum))
        return checksum


def network_fields(net: "Network") -> dict[str, Any]:
    return {**net.blueprint.to_fields(), "frozen": list(net.frozen)}


def describe(net: "Network") -> ModelFile:
    """The network as it is now. Hold its engine's lock."""
    normalization = net.normalization
    header = {
        "format": FORMAT,
        "network": network_fields(net),
        "class_names": net.class_names,
        "resize": net.resize,
        "flip_average": net.flip_average,
        "input_peak": normalization.peak if normalization else None,
        "calibrated": net.calibrated,
        "step": net.step,
    }
    file = ModelFile(header, net.engine.store.read(net.graph.variables.values()))
    if normalization:
        file.add("input", {"mean": normalization.mean, "std": normalization.std})
    return file


def apply(file: ModelFile, net: "Network") -> None:
    """Give a network of the right layers all that the file holds, apart from the variables."""
    header, normalization = file.header, None
    if header["input_peak"] is not None:
        mean, std = file.tensors["input/mean"], file.tensors["input/std"]
        if not mean.shape == std.shape == (net.graph.input.c,):
            raise InputError("its normalisation does not match its input")
        finite_range("input/mean", mean)
        specs.number(1e-31)("input/std", finite_range("input/std", std)[0])
        normalization = InputNormalization(mean, std, specs.number(0)("input_peak", header["input_peak"]))
    net.class_names, net.resize, net.flip_average = header["class_names"], header["resize"], header["flip_average"]
    net.calibrated = specs.flag("calibrated", header["calibrated"])
    net.engine.step = specs.whole(0, 2**62)("step", header["step"])
    net.engine.set_normalization(normalization)


def write(path: StrPath, file: ModelFile) -> None:
    from safetensors.numpy import save

    if not parallel.world().is_root:
        return
    for name, array in file.tensors.items():
        if not np.isfinite(array).all():
            raise DivergenceError(f"{name} is no longer finite, so {path} was not written; try a lower learning rate")
    file.header = json.loads(json.dumps(file.header))  # As a reader will see it, with text for keys.
    header = json.dumps({**file.header, "checksum": file.checksum()})
    write_atomically(path, save(file.tensors, metadata={METADATA_KEY: header}))


def locate(path: StrPath) -> Path:
    """A run folder stands for its best model."""
    return Path(path, BEST) if Path(path).is_dir() else Path(path)


def read(path: StrPath) -> ModelFile:
    from safetensors import SafetensorError, safe_open

    if not Path(path).is_file():
        raise InputError(f"{path}: {'not a file' if Path(path).exists() else 'no such file'}; give a model file")
    try:
        with safe_open(path, "numpy") as opened:
            text = (opened.metadata() or {}).get(METADATA_KEY)
            if text is None:
                raise InputError(f"{path}: a safetensors file, but not a minidnn model")
            with blaming(path):
                header = json.loads(text)
                version = specs.whole(1)("format", header["format"])
            if version > FORMAT:
                raise InputError(f"{path}: its format is {version}, and this minidnn reads up to {FORMAT}; upgrade it")
            with blaming(path):
                names = opened.keys()
                if any(opened.get_slice(name).get_dtype() != "F32" for name in names):
                    raise InputError("its tensors are not all float32")
                file = ModelFile(header, {name: opened.get_tensor(name) for name in names})
                if header.pop("checksum") != file.checksum():
                    raise InputError("its checksum does not match")
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path}: not a model file, or one that is damaged or cut short ({error})") from None
    return file


@contextmanager
def blaming(path: StrPath) -> Iterator[None]:
    """Whatever is missing or malformed in here came from that file."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{path}: the model file is damaged: it has no {error}") from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"{path}: the model file is damaged: {error}") from None
