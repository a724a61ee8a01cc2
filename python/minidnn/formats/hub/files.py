"""A pretrained model's files, in a folder or on the Hugging Face Hub. Only data is fetched, and nothing is run."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from minidnn.errors import InputError

SCHEME = "hf://"
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
_CARD = "README.md"
_CARD_SECONDS = 3.0  # A model that is otherwise cached waits no longer than this for its licence.
_ADDRESS = re.compile(r"hf://(?P<repository>[\w.-]+/[\w.-]+)(?:@(?P<revision>\w[\w./-]*))?", re.ASCII)
_COPY_IT = f"or download {CONFIG} and {WEIGHTS} elsewhere, and give their folder"


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.source = path.resolve().name  # A saved model does not tell where its maker keeps things.
        self.revision: str | None = None

    def find(self, name: str, patience: float | None = None) -> Path | None:
        """None if the model has no such file."""
        path = self._path / name
        return path if path.is_file() else None

    def settings(self, name: str) -> dict[str, Any] | None:
        """The contents of a JSON file."""
        path = self.find(name)
        if path is None:
            return None
        try:
            values = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"cannot read its {name}: {error}") from None
        if not isinstance(values, dict):
            raise InputError(f"its {name} does not hold a mapping")
        return values

    def licence(self) -> str | None:
        """What the front matter of the model's card says, if there is one to be had."""
        from ruamel.yaml import YAML
        from ruamel.yaml.error import YAMLError

        try:
            card = self.find(_CARD, _CARD_SECONDS)
            front = card and re.match(r"\s*---\n(.*?)\n---", card.read_text("utf-8-sig"), re.DOTALL)
            fields = YAML(typ="safe").load(front[1]) if front else None
        except (OSError, ValueError, YAMLError):
            return None
        if not isinstance(fields, dict):
            return None
        licence = fields.get("license_name") or fields.get("license")
        names = licence if isinstance(licence, list) else [licence]
        return ", ".join(name for name in names if isinstance(name, str)) or None


class Repository(Folder):
    """Its files all come from one commit. Those in huggingface_hub's cache are used without asking the Hub."""

    def __init__(self, address: str) -> None:
        match = _ADDRESS.fullmatch(address)
        if not match or ".." in address:
            raise InputError("write hf://OWNER/NAME or hf://OWNER/NAME@REVISION, as in hf://facebook/dinov2-small")
        self._name = match["repository"]
        self.source = SCHEME + self._name
        self.revision = match["revision"] or "main"
        if config := self.find(CONFIG):
            self.revision = config.parent.name  # The cache's folders are named after commits.

    def find(self, name: str, patience: float | None = None) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub import constants, errors

        try:
            cached = hub.try_to_load_from_cache(self._name, name, revision=self.revision)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
            # A download would retry for half a minute before it said that there is no network.
            url = hub.hf_hub_url(self._name, name, revision=self.revision)
            with suppress(errors.EntryNotFoundError):  # The download records in the cache that the file is absent.
                hub.get_hf_file_metadata(url, timeout=patience or constants.HF_HUB_ETAG_TIMEOUT)
            return Path(hub.hf_hub_download(self._name, name, revision=self.revision))
        except Exception as error:  # The classes of network errors change with the library's HTTP client.
            if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
                return None
            if name != CONFIG and _status(error) == 404:  # A mirror may not say what it is that is missing.
                return None
            raise InputError(self._advice(name, error)) from None

    def _advice(self, name: str, error: Exception) -> str:
        from huggingface_hub import constants, errors

        page = f"https://huggingface.co/{self._name}"
        sign_in = "run `hf auth login` or set HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            return f"the model is gated; accept its terms at {page}, then {sign_in}"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"the model has no revision {self.revision!r}; choose one from {page}/commits, or leave it out"
        if isinstance(error, errors.HFValidationError) or _status(error) in (401, 403, 404):
            return f"the Hub has no such model, or refuses it; check the name and revision, or if private, {sign_in}"
        if isinstance(error, errors.OfflineModeIsEnabled):
            return f"its {name} is not in the cache, and HF_HUB_OFFLINE is set; unset it, {_COPY_IT}"
        if isinstance(error, OSError) and error.errno:
            return (
                f"cannot keep its {name} in {constants.HF_HUB_CACHE}: {error.strerror}; "
                "set HF_HOME to a folder that has room"
            )
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        return (
            f"its {name} is not in the cache, and the Hub cannot be reached ({reason}); "
            f"connect to the network once, {_COPY_IT}"
        )


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
