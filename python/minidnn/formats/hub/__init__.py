"""Pretrained models in timm's and Transformers' formats, from a folder or the Hugging Face Hub.

`files` finds a model's files, `timm` or `transformers` reads its config into a `Recipe`, and `convnets` or `vit` makes
its layers from its `Tensors`. docs/pretrained.md says what is supported.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from minidnn.errors import InputError
from minidnn.formats.hub import timm, transformers
from minidnn.formats.hub.files import CONFIG, SCHEME, WEIGHTS, Folder, Repository
from minidnn.formats.hub.recipe import FAMILIES, Recipe
from minidnn.formats.hub.tensors import Tensors
from minidnn.formats.modelfile import BEST, ModelFile
from minidnn.nn.blueprint import Blueprint
from minidnn.nn.card import Card
from minidnn.nn.losses import Loss
from minidnn.nn.preprocessing import Normalization, Preprocessing
from minidnn.util.files import StrPath

_RESAVE = (
    "in PyTorch, save it with timm.models.save_for_hf(model, FOLDER, safe_serialization=True) or with "
    "model.save_pretrained(FOLDER), and give that folder"
)


def is_address(source: StrPath) -> bool:
    """A Path has made one slash of the two."""
    return os.fspath(source).startswith(SCHEME if isinstance(source, str) else SCHEME[:-1])


def holds(source: StrPath) -> bool:
    """Whether it is an address, or the folder of such a model."""
    if is_address(source):
        return True
    folder = Path(source)
    return not (folder / BEST).exists() and any((folder / name).is_file() for name in (CONFIG, WEIGHTS))


def read(source: StrPath) -> ModelFile:
    name = os.fspath(source)
    try:
        folder = Repository(SCHEME + name.partition(":")[2].lstrip("/")) if is_address(source) else Folder(Path(source))
        return _convert(folder, _recipe(folder))
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{name}: its files are not as timm or Transformers writes them ({error!r})") from None


@contextmanager
def advising(path: Path) -> Iterator[None]:
    """If this file turns out to be no minidnn model, and looks like another framework's, say what to do."""
    try:
        yield
    except InputError:
        _refuse_foreign(path)
        raise


def _refuse_foreign(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix in (".pt", ".pth", ".bin", ".ckpt"):
        raise InputError(f"{path}: a PyTorch file is a pickle, which can run code, so minidnn opens none; {_RESAVE}")
    if suffix in (".onnx", ".h5", ".keras", ".tflite"):
        raise InputError(
            f"{path}: minidnn does not read {suffix} files; give the model that it was exported from, as a "
            f"minidnn file, as hf://OWNER/NAME, or as a folder with {CONFIG} and {WEIGHTS}"
        )
    if path.name == WEIGHTS and path.is_file() and path.with_name(CONFIG).is_file():
        raise InputError(f"{path}: not a minidnn model; if it is timm's or Transformers', give its folder")


def _recipe(folder: Folder) -> Recipe:
    config = folder.settings(CONFIG)
    if config is None:
        raise InputError(f"it has no {CONFIG}, which names the architecture; minidnn reads {FAMILIES}")
    if "architecture" in config:
        return timm.recipe(config)
    if "model_type" in config:
        return transformers.recipe(config, folder)
    raise InputError(f"its {CONFIG} names no architecture; minidnn reads {FAMILIES}")


def _convert(folder: Folder, recipe: Recipe) -> ModelFile:
    weights = folder.find(WEIGHTS)
    if weights is None:
        raise InputError(f"it has no {WEIGHTS}, the only form of weights that minidnn reads; {_RESAVE}")
    tensors = Tensors(weights)
    layers, names, loss = recipe.features(tensors), None, "none"
    if tensors.has(recipe.head):
        head = tensors.dense(recipe.head)
        layers, names, loss = [*layers, head], recipe.class_names(head.units), recipe.loss
    blueprint = Blueprint(layers, recipe.input_shape, loss=Loss.from_data(loss))
    variables = tensors.variables(blueprint.graph())

    inputs = Normalization(np.array(recipe.mean, np.float32), np.array(recipe.std, np.float32), peak=255, least=0)
    inputs = inputs.spread(recipe.input_shape[2])
    targets = Normalization.identity(1) if loss == "mse" else None
    source = {"name": folder.source, "revision": folder.revision, "licence": folder.licence() or recipe.licence}
    statistics = [name for name in variables if name.endswith((".mean", ".variance"))]
    card = Card(class_names=names, source=source, calibrated=True, given=statistics)
    return ModelFile.build(blueprint, variables, Preprocessing(recipe.image_fit, inputs, targets), card)
