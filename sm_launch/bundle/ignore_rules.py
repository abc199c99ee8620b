"""The rules of ``.gitignore`` and ``.smignore``."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from sm_launch.entry_points.data.charsets import decode
from sm_launch.entry_points.shared.credential_files import is_asked_for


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
