"""Which files of a source folder go into the bundle, and which of a data folder to the job."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from sm_launch.entry_points.data.charsets import decode
from sm_launch.entry_points.shared import credential_files
from sm_launch.entry_points.shared.credential_files import BY_NAME, Credential, is_asked_for
from sm_launch.errors import JobError, refusal

MOST_FILES = 50_000
MOST_BYTES = 5 << 30
MOST_DEPTH = 50
# Past this many numbered files of one suffix, the rest are examples too, and are judged by name alone.
MOST_NUMBERED_READ = 2000
HISTORY = Credential("version control")
_VERSION_CONTROL = (".git", ".hg", ".svn")
_INSTALLED = ("requirements.txt", "setup.py")
_NEVER = GitIgnoreSpec.from_lines(
    """.venv/ .tox/ .nox/ __pycache__/ *.pyc .cache/ .*_cache/ .hypothesis/ .ipynb_checkpoints/ node_modules/
    *.egg-info/ .DS_Store .sm-launch/""".split()
)
_SHRINK = "List what the job does not need in .smignore, or give a smaller --source-dir; data belongs in --data."


@dataclass
class Selection:
    """A folder's files, each by its name in the bundle or the channel."""

    files: dict[str, Path] = field(default_factory=dict)
    left_out: dict[str, Credential] = field(default_factory=dict)
    # Those among ``files`` that hold a credential, and that .smignore asks for.
    brought_back: dict[str, Credential] = field(default_factory=dict)
    # Those among ``files`` that hold a credential, and without which the job would be another.
    needed: dict[str, Credential] = field(default_factory=dict)
    # The ! lines of every .smignore that applies.
    wishes: set[str] = field(default_factory=set)

    def add(self, other: Selection, folder: str) -> None:
        """Take in another's files, under a folder of that name or, without one, at the top."""
        prefix = f"{folder}/" if folder else ""
        self.files.update((prefix + name, path) for name, path in other.files.items())
        self.left_out.update((prefix + name, found) for name, found in other.left_out.items())
        self.brought_back.update((prefix + name, found) for name, found in other.brought_back.items())
        self.needed.update((prefix + name, found) for name, found in other.needed.items())
        self.wishes |= other.wishes


class _Entry(NamedTuple):
    name: str
    path: Path
    rules: list[Rule]
    # What its name, or that of a link's target, shows it to be.
    credential: Credential | None


def source_folder(root: Path, script: str | None, skip: Iterable[Path] = ()) -> Selection:
    """Links stand for their targets. The script is always in."""
    walk = _Walk(root, is_source=True, skip={folder.resolve() for folder in skip} - {root.resolve()})
    inherited, size = inherited_rules(root), 0
    entries = {script: _Entry(script, root / script, rules_for(root, root / script), None)} if script else {}
    for entry in walk.entries(inherited):
        entries[entry.name] = entry
        size += 0 if entry.credential else entry.path.stat().st_size
        if len(entries) > MOST_FILES or size > MOST_BYTES:
            message = f"the source folder {root} holds over {MOST_FILES:,} files or {MOST_BYTES >> 30} GiB."
            raise refusal(message, _SHRINK)
    selection = Selection(wishes=walk.wishes)
    for entry in entries.values():
        found = entry.credential or credential_files.in_file(str(entry.path))
        _sort_in(selection, entry, found, is_needed=entry.name in (script, *_INSTALLED))
    return selection


def data_folder(place: Path, most_searched_bytes: int = 0) -> Selection:
    """A channel's files: one file, or those of a folder. Of ``.smignore`` only the ``!`` lines count here.

    A large file is data, and is never left out for its content. Up to ``most_searched_bytes`` of such are searched.
    """
    selection = Selection()
    # The project's .smignore is usually beside the data folder, and not in it.
    rules = [rule for folder in reversed(place.parents) for rule in rules_in(folder, with_gitignore=False)]
    if not place.is_dir():
        names = place.parts[-2:], place.resolve().parts[-2:]
        is_named = any(credential_files.is_named_as_credential("/".join(parts)) for parts in names)
        found = BY_NAME if is_named else credential_files.in_file(str(place))
        _sort_in(selection, _Entry(place.name, place, rules, None), found, is_needed=True)
        return selection
    numbered: Counter[str] = Counter()
    for entry in _Walk(place, is_source=False).entries(rules):
        found, name = entry.credential, entry.path.name
        if not found and credential_files.may_be_text(name):
            stem, suffix = os.path.splitext(name)
            is_numbered = re.search(r"\d", stem)
            numbered[suffix] += 1 if is_numbered else 0
            if not is_numbered or numbered[suffix] <= MOST_NUMBERED_READ:
                size = entry.path.stat().st_size
                if size <= credential_files.MOST_SETTINGS_BYTES or suffix in (".ipynb", ".py"):
                    found = credential_files.in_file(str(entry.path))
                elif most_searched_bytes > 0:
                    most_searched_bytes -= min(size, credential_files.MOST_READ)
                    found = credential_files.in_file(str(entry.path))
        _sort_in(selection, entry, found, is_needed=bool(found and (found.is_in_rows or found.is_in_prose)))
    return selection


def data_files(place: Path) -> dict[str, Path]:
    """What a job gets of a channel, by the names in the channel."""
    return data_folder(place).files if place.is_dir() else {place.name: place}


def holds_data(place: Path) -> bool:
    """Whether there is a byte in the file, or in any file of the folder."""
    paths = (entry.path for entry in _Walk(place, is_source=False).entries([])) if place.is_dir() else [place]
    return any(path.is_file() and path.stat().st_size for path in paths)


def is_shipped(root: Path, file: Path) -> bool:
    """Whether the ignore files let a file under ``root`` through."""
    way = [path for path in (file, *file.parents) if root in path.parents]
    return file.is_file() and not any(is_ignored(path, path != file, rules_for(root, path)) for path in way)


def _sort_in(selection: Selection, entry: _Entry, found: Credential | None, is_needed: bool) -> None:
    if found and found != HISTORY and is_brought_back(entry.path, entry.rules) and entry.path.is_file():
        selection.brought_back[entry.name] = found
    elif found and (is_needed or (found.line and _is_part_of_a_model(entry.path))):
        selection.needed[entry.name] = found
    elif found:
        selection.left_out[entry.name] = found
        return
    selection.files[entry.name] = entry.path


def _is_part_of_a_model(path: Path) -> bool:
    """Transformers has saved tokens in these. Without one of them, it would load another tokenizer, or no model."""
    if path.name == "config.json":
        return b'"model_type"' in path.read_bytes()
    return bool(re.fullmatch(r"(tokenizer|adapter|generation|(pre)?processor)_config\.json", path.name))


class _Walk:
    """The files under a folder, in order. Only in a source folder do ignore files and caches keep any out."""

    def __init__(self, root: Path, is_source: bool, skip: set[Path] | None = None) -> None:
        self._root, self._is_source, self._skip = root, is_source, skip or set()
        # The folder's own name counts, since it may be ~/.ssh. Those above it do not.
        self._above_root = root.resolve().parent
        self.wishes: set[str] = set()

    def entries(self, inherited: list[Rule]) -> Iterator[_Entry]:
        return self._under(self._root, "", inherited, ())

    def _under(self, folder: Path, prefix: str, rules: list[Rule], above: tuple[Path, ...]) -> Iterator[_Entry]:
        real = folder.resolve()
        if real in self._skip:
            return
        if real in above or len(above) > MOST_DEPTH:
            problem = "is a link to a folder above itself" if real in above else f"is over {MOST_DEPTH} folders deep"
            raise self._refusal(f"{folder} {problem}.", "Remove it")
        rules = rules + rules_in(folder, with_gitignore=self._is_source)
        self.wishes.update(line for rule in rules for line in rule.brings_back)
        real_folder = self._real_name(real)
        try:
            with os.scandir(folder) as listing:
                children = sorted(listing, key=lambda child: child.name)
        except OSError as error:
            raise self._refusal(f"{folder} cannot be read: {error.strerror}.", "Allow it") from None
        for child in children:
            path, name, is_link = folder / child.name, prefix + child.name, child.is_symlink()
            is_folder = os.path.isdir(path) if is_link else child.is_dir()
            real_name = self._real_name(os.path.realpath(path)) if is_link else f"{real_folder}/{child.name}"
            own_names = {child.name, real_name.rpartition("/")[2]}
            if self._is_source and (_is_unwanted(path, own_names, is_folder) or is_ignored(path, is_folder, rules)):
                continue
            if own_names.intersection(_VERSION_CONTROL) and not is_brought_back(path, rules, is_folder):
                if not self._is_source:
                    yield _Entry(name, path, rules, HISTORY)
            elif is_folder:
                yield from self._under(path, f"{name}/", rules, (*above, real))
            elif self._is_named_as_credential(name, real_name):
                yield _Entry(name, path, rules, BY_NAME)
            elif not os.access(path, os.R_OK):
                problem = "cannot be read" if os.path.exists(path) else "is a link to nothing"
                raise self._refusal(f"{path} {problem}.", "Mend or remove it")
            elif child.is_file():
                yield _Entry(name, path, rules, None)

    def _is_named_as_credential(self, name: str, real_name: str) -> bool:
        """A link's own name counts as well as its target's."""
        names = [real_name] if real_name == f"{self._root.name}/{name}" else [real_name, name]
        return any(map(credential_files.is_named_as_credential, names))

    def _real_name(self, real: Path | str) -> str:
        return os.path.relpath(real, self._above_root).replace(os.sep, "/")

    def _refusal(self, message: str, fix: str) -> JobError:
        return refusal(message, f"{fix}, or list it in .smignore." if self._is_source else f"{fix}.")


def _is_unwanted(path: Path, names: set[str], is_folder: bool) -> bool:
    if any(_NEVER.match_file(f"{name}/" if is_folder else name) for name in names):
        return True
    if is_folder and os.path.exists(path / "code" / "smtc_launcher.py"):
        # An earlier run's model, unless the folder is also a package of the user's.
        return not any(path.glob("*.py"))
    return is_folder and any(os.path.exists(path / sign) for sign in ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"))


class Rule(NamedTuple):
    """One ignore file. Lists of them start with the outermost."""

    folder: Path
    spec: GitIgnoreSpec
    # Its ! lines, if it is a .smignore. One in .gitignore speaks of the repository, and brings no credentials back.
    brings_back: tuple[str, ...]


def rules_in(folder: Path, with_gitignore: bool = True) -> list[Rule]:
    rules, names = [], (".gitignore", ".smignore") if with_gitignore else (".smignore",)
    for path in (folder / name for name in names):
        if os.path.isfile(path):
            text, _ = decode(path.read_bytes())
            lines = list(filter(_is_pattern, text.splitlines()))
            negated = tuple(line for line in lines if line.startswith("!") and path.name == ".smignore")
            rules.append(Rule(folder, GitIgnoreSpec.from_lines(lines), negated))
    return rules


def inherited_rules(root: Path) -> list[Rule]:
    """The rules of the folders between a repository's top and ``root``, unless they ignore ``root`` as a whole."""
    top = next((folder for folder in (root, *root.parents) if os.path.exists(folder / ".git")), root)
    rules = [rule for folder in reversed(root.parents) if folder.is_relative_to(top) for rule in rules_in(folder)]
    return [rule for rule in rules if not is_ignored(root, True, [rule])]


def rules_for(root: Path, path: Path) -> list[Rule]:
    """All that apply to a path under ``root``."""
    folders = [folder for folder in reversed(path.parents) if folder.is_relative_to(root)]
    return inherited_rules(root) + [rule for folder in folders for rule in rules_in(folder)]


def is_ignored(path: Path, is_folder: bool, rules: list[Rule]) -> bool:
    for rule in reversed(rules):
        name = path.relative_to(rule.folder).as_posix()
        verdict = rule.spec.check_file(f"{name}/" if is_folder else name).include
        if verdict is not None:
            return verdict
    return False


def is_brought_back(path: Path, rules: list[Rule], is_folder: bool = False) -> bool:
    for rule in rules:
        for line in rule.brings_back:
            name = path.relative_to(rule.folder).as_posix()
            matched = GitIgnoreSpec.from_lines([line]).check_file(f"{name}/" if is_folder else name).include is False
            if matched and is_asked_for(line, name):
                return True
    return False


def _is_pattern(line: str) -> bool:
    """Git passes over a malformed line."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True
