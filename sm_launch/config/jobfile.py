"""Reading a YAML job file so that each value keeps its text and line: ``007``, ``1.10`` and ``off`` stay as typed."""

import json
import os
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from sm_launch.console import Console
from sm_launch.entry_points.data.charsets import decode
from sm_launch.errors import JobError, refusal
from sm_launch.spec import MAPPINGS, Mark, Origin, keys_marked

MOST_BYTES = 256 * 1024
MOST_DEPTH = 20
MOST_VALUES = 20_000
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")


@dataclass
class Layer:
    """The values that one file, or the flags, give a job, and the origin of each by dotted key."""

    values: dict[str, object]
    origins: dict[str, Origin] = field(default_factory=dict)

    def mapping(self, key: str) -> dict[str, object]:
        """The entries under a key. A value of another form has none, and the spec refuses it later."""
        value = self.values.get(key)
        return value if isinstance(value, dict) else {}

    def is_from_preset(self, key: str) -> bool:
        return key in self.origins and self.origins[key].is_preset


def read_job_file(path: Path, preset: str | None = None) -> Layer:
    """The file's values, with its paths taken from its own folder. ``preset`` is its name, if it is one."""
    if path.suffix == ".py":
        raise refusal(f"{path} is a script, not a job file.", "Give it without -f, or in Python as script=.")
    reader = _Reader(f"preset {preset}", "preset") if preset else _Reader(str(path), "job file")
    values = reader.parse(_read_text(path), ())
    if values is None:
        raise refusal(f"the job file {path} is empty.", "Write the job in it, such as `script: train.py`.")
    if not isinstance(values, dict):
        raise refusal(f"the job file {path} is not a mapping of keys.", "Write lines such as `script: train.py`.")
    _anchor_paths(values, path.parent)
    return Layer(values, reader.origins)


def first_comment(path: Path) -> str:
    """What a preset says of itself, or why it cannot be read."""
    try:
        comment = re.search(r"^#+[ \t]*(\w.*)", _read_text(path), re.MULTILINE)
    except JobError as error:
        return error.findings[0].message
    return "".join(filter(str.isprintable, comment[1][:200])).strip() if comment else ""


def parse_value(text: str, path: tuple[str, ...], source: str) -> object:
    """The value of ``--set``: a list, a mapping or null as in a job file, and anything else as typed."""
    return _Reader(source, "--set").parse(text, path) if text == "null" or text.startswith(("[", "{")) else text


class _Reader:
    def __init__(self, source: str, kind: Literal["job file", "preset", "--set"]) -> None:
        self.origins: dict[str, Origin] = {}
        self._source, self._kind = source, kind
        self._count = self._size = 0

    def parse(self, text: str, path: tuple[str, ...]) -> object:
        yaml = YAML(typ="safe", pure=True)
        try:
            # The parser takes quadratic time over deep brackets, so they are counted first.
            depth = 0
            for bracket in re.findall(r"[\[\]{}]", text):
                depth = max(0, depth + (1 if bracket in "[{" else -1))
                if depth > 10 * MOST_DEPTH:
                    raise RecursionError
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                node = yaml.compose(text)
            return None if node is None else self._value(node, path, 0)
        except RecursionError:
            raise refusal(f"{self._source} nests deeper than {MOST_DEPTH} levels.", "Flatten it.") from None
        except (YAMLError, AssertionError) as error:
            mark = getattr(error, "problem_mark", None)
            where = f"{self._source}, line {mark.line + 1}," if mark else self._source
            problem = str(getattr(error, "problem", None) or error).splitlines()[0]
            fix = "Indent with spaces, and quote text that holds a colon or starts with a symbol."
            raise refusal(f"{where} is not valid YAML: {problem}.", fix) from None

    def _value(self, node: Node, path: tuple[str, ...], depth: int) -> object:
        self._spend(node, depth)
        if isinstance(node, ScalarNode):
            return None if _is_null(node) else node.value
        is_option = path[:1] == ("hyperparameters",) and len(path) > 1
        if isinstance(node, SequenceNode):
            if is_option:
                return [self._word(item, depth + 1) for item in node.value]
            return [self._value(item, (*path, str(i)), depth + 1) for i, item in enumerate(node.value)]
        if is_option:
            return self._json(node, depth)
        mapping = {}
        for key, (key_node, value) in self._entries(node, depth).items():
            self.origins[".".join((*path, key))] = Origin(self._kind, self._at(key_node))
            mapping[key] = self._value(value, (*path, key), depth + 1)
        return mapping

    def _word(self, node: Node, depth: int) -> object:
        return self._value(node, (), depth) if isinstance(node, ScalarNode) else self._json(node, depth)

    def _json(self, node: Node, depth: int) -> str:
        self._spend(node, depth)
        if isinstance(node, SequenceNode):
            return "[" + ", ".join(self._json(item, depth + 1) for item in node.value) + "]"
        if isinstance(node, MappingNode):
            entries = self._entries(node, depth).items()
            pairs = (f"{json.dumps(k, ensure_ascii=False)}: {self._json(v, depth + 1)}" for k, (_, v) in entries)
            return "{" + ", ".join(pairs) + "}"
        if _is_null(node):
            return "null"
        if _is_plain(node) and (_JSON_NUMBER.fullmatch(node.value) or node.value.lower() in ("true", "false")):
            return str(node.value if node.value[-1].isdigit() else node.value.lower())
        return json.dumps(node.value, ensure_ascii=False)

    def _entries(self, node: Node, depth: int) -> dict[str, tuple[Node, Node]]:
        merged: dict[str, tuple[Node, Node]] = {}
        own: dict[str, tuple[Node, Node]] = {}
        for key, value in node.value:
            self._spend(key, depth)
            if not isinstance(key, ScalarNode):
                raise self._fault(key, "has a key that is not text", "Quote a value that starts with a brace.")
            if key.value == "<<" and _is_plain(key):
                for base in reversed(value.value if isinstance(value, SequenceNode) else [value]):
                    if not isinstance(base, MappingNode):
                        raise self._fault(key, "merges something that is not a mapping", "Point << at a mapping.")
                    merged.update(self._entries(base, depth + 1))
            elif key.value in own:
                raise self._fault(key, f"sets {key.value} a second time", "Keep one of the two.")
            else:
                own[key.value] = (key, value)
        return {**merged, **own}

    def _spend(self, node: Node, depth: int) -> None:
        """Aliases let a small file stand for a huge or endless one."""
        self._count += 1
        self._size += len(node.value) if isinstance(node, ScalarNode) else 0
        if depth > MOST_DEPTH:
            raise RecursionError
        if self._count > MOST_VALUES or self._size > 4 * MOST_BYTES:
            limit = f"{MOST_VALUES:,} values or 1 MiB of text"
            raise self._fault(node, f"is past the limit of {limit}", "Use fewer aliases.")
        if not str(node.tag).startswith("tag:yaml.org,2002:") or "python/" in str(node.tag):
            fix = "Quote text that starts with !."
            raise self._fault(node, f"has the tag {node.tag}, which job files do not use", fix)

    def _at(self, node: Node) -> str:
        return f"{self._source}, line {node.start_mark.line + 1}"

    def _fault(self, node: Node, what: str, fix: str) -> JobError:
        return refusal(f"{self._at(node)}, {what}.", fix)


def _is_plain(node: Node) -> bool:
    """Whether a scalar was written without quotes."""
    return isinstance(node, ScalarNode) and not node.style


def _is_null(node: Node) -> bool:
    return _is_plain(node) and node.value in ("", "~", "null", "Null", "NULL")


def _read_text(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise refusal(f"the job file {path} cannot be read: {error.strerror}.", "Check the path after -f.") from None
    if len(data) > MOST_BYTES:
        raise refusal(f"the job file {path} is over {MOST_BYTES // 1024} KiB.", "Move large values into data files.")
    text, charset = decode(data)
    if "\ufffd" in text:
        raise refusal(f"the job file {path} is not text, or is damaged.", "Save it as UTF-8.")
    if charset.is_guess:
        Console().say(
            f"warning: guessed the encoding {charset.name} for the job file {path}, where a line reads "
            f"{charset.line!r}. If that is not what the file says, save it as UTF-8."
        )
    return text


def anchored(value: object, folder: Path) -> str | None:
    """The value as a path from the folder, or None if it is a URL or no text."""
    if isinstance(value, str) and value and "://" not in value:
        return os.path.join(folder, os.path.expanduser(value))
    return None


def _anchor_paths(values: dict[str, object], folder: Path) -> None:
    in_repository: set[str] = set()
    if isinstance(git := values.get("git_config"), dict):
        in_repository = {"script", "source_dir", "dependencies"}
        if (repo := anchored(git.get("repo"), folder)) and os.path.exists(repo):
            git["repo"] = repo
    for key in (keys_marked(Mark.PATH) - in_repository) & values.keys():
        value = values[key]
        if isinstance(value, list):
            values[key] = [anchored(place, folder) or place for place in value]
        elif key not in MAPPINGS:
            values[key] = anchored(value, folder) or value
        elif isinstance(value, dict):
            values[key] = {name: anchored(place, folder) or place for name, place in value.items()}
    for key in keys_marked(Mark.PATH_OR_NAME) - in_repository:
        # A script that is not beside the file may be within source_dir, if there is one.
        is_bare_script = key == "script" and not values.get("source_dir")
        if (place := anchored(values.get(key), folder)) and (is_bare_script or os.path.exists(place)):
            values[key] = place
