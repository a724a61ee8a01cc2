"""The configs that are installed with the package."""

import os
import shlex
from pathlib import Path

from minidnn import _native
from minidnn.errors import InputError
from minidnn.util.specs import suggest

RECIPES = Path(_native.__file__).parent / "recipes"  # CMake installs both, in an editable install too.


def names() -> list[str]:
    return sorted(recipe.name for recipe in RECIPES.glob("*.yaml"))


def find(config: str | os.PathLike[str]) -> Path:
    """The file at this path; failing that, for a bare name, the installed recipe."""
    typed, path = os.fspath(config), Path(config)
    if path.exists() and not path.is_dir():
        return path
    for name in (typed, f"{typed}.yaml"):
        if name in names():
            return RECIPES / name
    if path.is_dir():
        raise InputError(
            f"{typed}: this is a folder; give a YAML config, or one of the recipes {', '.join(names())}. "
            f"For a folder of images, use: photos.yaml {shlex.quote(f'data.source={typed}')}"
        )
    if typed != path.name:
        raise InputError(f"{typed}: no such file")
    raise InputError(f"{typed}: no such file or installed recipe{suggest(typed, names())}")
