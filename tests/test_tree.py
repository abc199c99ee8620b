"""The rules of the tree that import-linter cannot state."""

import ast
import re
from collections import Counter

from sm_launch.spec import JobSpec
from sm_launch.traits import BACKENDS
from tests.support import ROOT

TOPS = ("sm_launch", "estimators", "entry_points")
# The two links in sm_launch/ lead to the other two folders.
SOURCE = {path.resolve().relative_to(ROOT) for top in TOPS for path in (ROOT / top).rglob("*.py")}


def test_no_folder_has_over_18_modules():
    assert not {folder: count for folder, count in Counter(path.parent for path in SOURCE).items() if count > 18}


def test_file_names_are_unique():
    names = Counter(path.name for path in SOURCE if not path.name.startswith("__"))
    assert not [name for name, count in names.items() if count > 1]


def test_the_tests_have_the_folders_of_the_source():
    tests = ROOT / "tests"
    folders = {path.parent.relative_to(tests) for top in TOPS for path in (tests / top).rglob("test_*.py")}
    assert folders
    assert folders <= {path.parent for path in SOURCE}


def test_only_backends_compare_a_backends_name():
    asking = {
        path
        for path in SOURCE
        for node in ast.walk(ast.parse((ROOT / path).read_text()))
        if isinstance(node, ast.Compare) and any(getattr(part, "value", None) in BACKENDS for part in ast.walk(node))
    }
    assert {path.parts[:2] for path in asking} == {("sm_launch", "backends")}


def test_the_manual_has_every_job_key():
    named = set(re.findall(r"`(\w+)", (ROOT / "docs" / "jobs.md").read_text()))
    assert set(JobSpec.model_fields) <= named


def test_the_guide_names_files_that_exist():
    files = re.findall(r"`([\w/]+\.(?:py|md))`", (ROOT / "docs" / "development.md").read_text())
    known = [str(path) for path in (*SOURCE, *ROOT.glob("*.md"), *ROOT.glob("docs/*"), *ROOT.glob("tests/**/*.py"))]
    assert files
    assert not [name for name in files if not any(path.endswith(name) for path in known)]


def test_every_folder_is_installed():
    listed = set(re.findall(r"^    (sm_launch[\w.]*)$", (ROOT / "setup.cfg").read_text(), re.MULTILINE))
    assert listed == {".".join(("sm_launch", *path.parent.parts)).replace(".sm_launch", "") for path in SOURCE}
