"""YAML text to plain data that remembers where each value was written, within fixed limits."""

import io
import re
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent, NodeEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from minidnn.errors import InputError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_NUMBER_LENGTH = 100  # A longer one is text, since Python cannot even print some.
MAX_VALUES = 20_000  # Counted with every alias written out.

Key = tuple[str | int, ...]

_TAG = "tag:yaml.org,2002:"
_ESCAPED = re.compile("[\x00-\x1f\x85\u2028\u2029]")  # What a backslash and a letter make in double quotes.
_BACKSLASH = "in double quotes, a backslash starts an escape such as \\t; use single quotes, or none"
_TYPED = {f"{_TAG}{kind}" for kind in ("bool", "int", "float")}


@dataclass(frozen=True)
class Origin:
    """Where a value was written."""

    where: str  # "file:line", or the override.
    folder: Path  # What a relative path there is relative to.
    in_file: bool
    text: str | None = None  # A scalar as typed: a folder called 007 is not the number 7.


@dataclass
class Document:
    """Nested dicts and lists, whose keys are all text, and the origin of each value by its path."""

    data: dict[str, Any]
    origins: dict[Key, Origin]

    @classmethod
    def read(cls, path: Path) -> "Document":
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        reader = _Reader(str(path), path.absolute().parent, in_file=True)
        data = reader.read(content, ())
        if not isinstance(data, dict):
            found = "it is empty" if data is None else "it has no keys"
            raise InputError(f"{path}:1: {found}; a config has lines such as 'input:', 'layers:' and 'data:'")
        return cls(data, reader.origins)

    def override(self, assignment: str, literal: Iterable[Key] = ()) -> Key:
        """Apply `train.epochs=3` or `layers.0.conv.size=5`, and return its key. Values not `literal` are YAML."""
        where = f"override {shorten(assignment)}"
        path, equals, text = assignment.partition("=")
        names = path.strip().split(".")
        if not equals or not all(names) or len(names) > MAX_DEPTH:
            raise InputError(f"{where}: write it as key=value, as in train.epochs=3")
        reader = _Reader(where, Path.cwd(), in_file=False)
        parent: Any = self.data
        key: Key = ()
        for depth, name in enumerate(names, 1):
            slot = _slot(parent, name, where, key)
            key = (*key, slot)
            if depth < len(names):
                child = parent.get(slot) if isinstance(parent, dict) else parent[slot]
                if child is None:
                    parent[slot], self.origins[key] = {}, reader.origin(0)
                elif isinstance(child, str):  # A kind's bare name, such as `arctan`, is about to get an argument.
                    parent[slot] = {child: None} if child == names[depth] else {"method": child}
                elif not isinstance(child, dict | list):
                    raise InputError(f"{where}: '{dotted(key)}' is {shorten(child)} and has no keys; set it as a whole")
                parent = parent[slot]
        if key in literal and text not in ("", "null"):
            parent[slot], reader.origins[key] = text, reader.origin(0, text)
        else:
            parent[slot] = reader.read(text.encode(errors="surrogateescape"), key)
        self.origins = {old: origin for old, origin in self.origins.items() if old[: len(key)] != key} | reader.origins
        return key

    def keep_as_typed(self, keys: Iterable[Key]) -> None:
        """Make text again of the values at these keys that were read as numbers or truth values."""
        for key in keys:
            if key in self.origins and self.at(key) is not None:
                self.at(key[:-1])[key[-1]] = self.origins[key].text or self.at(key)
                if isinstance(self.at(key), list):
                    self.keep_as_typed((*key, place) for place in range(len(self.at(key))))

    def at(self, key: Key) -> Any:
        value: Any = self.data
        for name in key:
            value = value[name]
        return value

    def overridden_in(self, key: Key) -> Key:
        """The first part of this value that an override set, or else the value itself."""
        inside = (inner for inner, origin in self.origins.items() if inner[: len(key)] == key and not origin.in_file)
        return next(inside, key)

    def origin(self, key: Key) -> Origin:
        """The origin of this value or, if it was left out, of the nearest one around it."""
        while key not in self.origins:
            key = key[:-1]
        return self.origins[key]

    def error(self, key: Key, message: str) -> InputError:
        pasted = r" (\xa0 is a no-break space; type a plain one)" if r"\xa0" in message else ""
        return InputError(f"{self.origin(key).where}: {message}{pasted}")

    @contextmanager
    def located(self, *key: str | int) -> Iterator[None]:
        """Put the file and line in front of an error that is about the value at this key."""
        try:
            yield
        except InputError as error:
            key = (*key, *getattr(error, "path", ()))
            is_list = (*key, 0) in self.origins  # A check does not say which item of a list of numbers is wrong.
            raise self.error(self.overridden_in(key) if is_list else key, str(error)) from None


def to_text(data: dict[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.width = 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True
    yaml.dump(data, text)
    return text.getvalue()


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def shorten(value: object) -> str:
    """A repr that stays short, and quick to make, however much the aliases in a value stand for."""
    limits = reprlib.Repr()
    limits.maxstring, limits.maxlevel = 100, 2
    return limits.repr(value)


def _slot(parent: dict[str, Any] | list[Any], name: str, where: str, key: Key) -> Any:
    if isinstance(parent, dict):
        return name
    places = {str(place): place % len(parent) for place in range(-len(parent), len(parent))}
    if name not in places:
        raise InputError(f"{where}: '{dotted(key)}' is a list of {len(parent)}; name an item by its place, from 0")
    return places[name]


@dataclass
class _Reader:
    name: str
    folder: Path
    in_file: bool
    origins: dict[Key, Origin] = field(default_factory=dict)
    # Apart from the parser, so that scalars follow YAML 1.2 whatever version a file declares.
    yaml: YAML = field(default_factory=lambda: YAML(typ="safe", pure=True))
    values: int = 0

    def read(self, content: bytes, key: Key) -> Any:
        if len(content) > MAX_BYTES:
            raise InputError(f"{self.name}: it is larger than a config may be ({MAX_BYTES // 1024} KiB)")
        parser = YAML(typ="safe", pure=True)
        parser.composer.warn_double_anchors = False
        try:
            self._check_events(content)
            root = parser.compose(content)
        except InputError:
            raise
        except MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except ReaderError as error:
            # The position counts bytes if they could not be decoded, and otherwise characters.
            text = content.decode("utf-8" if error.encoding == "unicode" else "latin-1", "replace")
            line = text.count("\n", 0, error.position)
            raise self._error(line, f"{error.reason}; save the config as plain text in UTF-8") from None
        except (AssertionError, ValueError, OverflowError) as error:  # How ruamel refuses `%YAML 1.9` or "\UFFFFFFFF".
            raise InputError(f"{self.name}: not valid YAML: {error}") from None
        self.origins[key] = self.origin(0)
        return None if root is None else self._value(root, key, 0, 0)

    def origin(self, line: int, text: str | None = None) -> Origin:
        return Origin(f"{self.name}:{line + 1}" if self.in_file else self.name, self.folder, self.in_file, text)

    def _check_events(self, content: bytes) -> None:
        """Apply the limits while parsing, before anything recurses or piles up."""
        depth = values = 0
        for event in YAML(typ="safe", pure=True).parse(content):
            depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
            values += isinstance(event, NodeEvent)
            self._check_limits(depth, values // 2, event.start_mark.line)  # Keys are events too.
            if tag := getattr(event, "tag", None):
                raise self._error(event.start_mark.line, f"tags such as {shorten(tag)} are not used; quote the text")

    def _check_limits(self, depth: int, values: int, line: int) -> None:
        if depth > MAX_DEPTH:
            raise self._error(line, f"it is nested more than {MAX_DEPTH} levels deep")
        if values > MAX_VALUES:
            raise self._error(line, f"it holds more than {MAX_VALUES:,} values, with its aliases written out")

    def _value(self, node: Node, key: Key, line: int, depth: int) -> Any:
        self.values += 1
        self._check_limits(depth, self.values, line)
        self.origins[key] = self.origin(line, node.value if isinstance(node, ScalarNode) else None)
        if isinstance(node, SequenceNode):
            return [self._value(item, (*key, i), item.start_mark.line, depth + 1) for i, item in enumerate(node.value)]
        if isinstance(node, MappingNode):
            entries = self._entries(node, depth).items()
            return {name: self._value(value, (*key, name), at, depth + 1) for name, (at, value) in entries}
        return self._scalar(node)

    def _scalar(self, node: Any) -> Any:
        """A number or a truth value is one in quotes too: keys and paths, the only free text, are read as typed."""
        if node.tag == f"{_TAG}null":
            return None
        # A lone tab is a separator, and an absolute path, which `to_text` may have written, is not from Windows.
        if node.style == '"' and _ESCAPED.search(node.value) and node.value != "\t" and not node.value.startswith("/"):
            raise self._error(node.start_mark.line, _BACKSLASH)
        if len(node.value) > MAX_NUMBER_LENGTH:
            return node.value
        tag = str(self.yaml.resolver.resolve(ScalarNode, node.value, (True, False)))
        try:
            return self.yaml.constructor.construct_object(ScalarNode(tag, node.value)) if tag in _TYPED else node.value
        except (ValueError, IndexError):  # Such as `0x_`, which looks like a number and is none.
            return node.value

    def _entries(self, node: Node, depth: int) -> dict[str, tuple[int, Node]]:
        """A mapping's lines and values by key as typed, with what `<<` merges in."""
        line = node.start_mark.line
        if not isinstance(node, MappingNode):
            raise self._error(line, "'<<' merges keys, and this has none")
        self._check_limits(depth, self.values, line)
        own: dict[str, tuple[int, Node]] = {}
        merged: dict[str, tuple[int, Node]] = {}
        for name, value in node.value:
            line = name.start_mark.line
            if not isinstance(name, ScalarNode):
                raise self._error(line, "a key must be a word, not a list or a mapping")
            if name.value in own:
                raise self._error(line, f"key {shorten(name.value)} is already set on line {own[name.value][0] + 1}")
            if name.tag != f"{_TAG}merge":
                own[name.value] = line, value
                continue
            for source in value.value if isinstance(value, SequenceNode) else [value]:
                merged = self._entries(source, depth + 1) | merged
                self.values += 1 + len(merged)
                self._check_limits(depth, self.values, line)
        return merged | own

    def _syntax_error(self, error: MarkedYAMLError) -> InputError:
        line = error.problem_mark.line
        if "escape" in error.problem and "double-quoted" in (error.context or ""):
            return self._error(line, _BACKSLASH)
        if "'\\t'" in error.problem:
            return self._error(line, "there is a tab here; YAML needs spaces")
        context = ""
        if error.context and error.context_mark and self.in_file:
            context = f", {error.context} from line {error.context_mark.line + 1}"
        return self._error(line, f"not valid YAML: {error.problem}{context}")

    def _error(self, line: int, message: str) -> InputError:
        return InputError(f"{self.origin(line).where}: {message}")
