import sys

import pytest

from sm_launch.checks.script.syntax import findings
from sm_launch.planning.draft import draft
from sm_launch.spec import make_spec
from tests.support import write

PY38 = {"instance": "ml.g5.xlarge", "pytorch_version": "1.12"}
PY39 = {"instance": "ml.g5.xlarge", "pytorch_version": "1.13"}
PY312 = {"instance": "ml.g5.xlarge", "pytorch_version": "2.8"}
MATCH = "match 1:\n    case 1: pass\n"


@pytest.fixture
def syntax(check):
    return lambda *words, **keys: [each for each in check(*words, **keys) if each.check == "syntax"]


@pytest.mark.parametrize("keys", [{}, PY38, PY312, {**PY312, "image": "example.com/mine:1"}])
@pytest.mark.parametrize(
    "line", ["def f(:", "print 'a'", "return 1", "  y = 2", "x = 'C:\\Users'", "x = 1\0", "f(a=1, a=2)", "nonlocal q"]
)
def test_a_syntax_error_is_refused_with_its_line(syntax, line, keys):
    (finding,) = syntax(f"x = 1\n{line}\n", **keys)
    assert finding.severity == "error"
    assert "train.py, line 2" in finding.message


@pytest.mark.parametrize(
    ("source", "since", "keys"),
    [
        (MATCH, "3.10", PY39),
        ("try: pass\nexcept* OSError: pass\n", "3.11", PY39),
        ("with (open('a') as a, open('b') as b): pass\n", "3.9", PY38),
        ('d = {}\nprint(f"{d["a"]}")\n', "3.12", {"instance": "ml.g5.xlarge", "pytorch_version": "2.5"}),
        ("type Number = int\n", "3.12", PY38),
        ("def first[T](items: T): pass\n", "3.12", PY39),
        ("def f(a: list[int]): pass\n", "3.9", PY38),
        ("class A:\n    size: int | None = None\n", "3.10", PY39),
    ],
)
def test_syntax_is_held_against_the_images_python_and_not_this_one(syntax, source, since, keys):
    (finding,) = syntax(source, **keys)
    assert finding.severity == "error"
    assert f"needs Python {since}" in finding.message
    assert not syntax(source, **PY312)
    assert not syntax(source, **keys, image="example.com/mine:1")


@pytest.mark.parametrize(
    "source",
    [
        "from __future__ import annotations\ndef f(a: list[int] | None): pass\n",
        "def f(a: 'list[int]'):\n    b: dict[str, int] = {}\n",
        "from typing import List as list\nx: list[int] = []\n",
        "import sys\nif sys.version_info >= (3, 10):\n    x: int | None = None\n",
        "match = 1\ntype = match\nwith (open('a')) as a: pass\nprint(f'{match=}', (y := 2))\n",
        "x = " + "-" * 3000 + "1\n",
        "x = " + " + ".join(["1"] * 20_000) + "\n",
    ],
    ids=range(7),
)
def test_what_python_3_8_takes_or_cannot_be_judged_passes(syntax, source):
    assert not syntax(source, **PY38)


def test_postponed_annotations_are_advised_only_where_they_help(syntax):
    assert "from __future__" in syntax("def f(a: list[int]): pass\n", **PY38)[0].fix
    (finding,) = syntax("def f(*a: *Ts): pass\n", **PY38)
    assert "annotation needs Python 3.11" in finding.message and "from __future__" not in finding.fix


def test_without_an_instance_the_rehearsals_interpreter_counts(syntax, tmp_path):
    old = write(tmp_path / "python", "#!/bin/sh\necho Python 3.9.1\n")
    old.chmod(0o755)
    assert "the rehearsal has Python 3.9" in syntax(MATCH, python=str(old))[0].message
    assert not syntax(MATCH, python=sys.executable)


@pytest.mark.parametrize(
    ("script", "severity"),
    [
        ("import helper\n", "error"),
        ("from package import inner\n", "error"),
        ("if __name__ == '__main__':\n    import helper\n", "error"),
        ("try:\n    import helper\nexcept Exception:\n    pass\n", "warning"),
        ("import sys\nif sys.argv[1:]:\n    from package import inner\n", "warning"),
        ("def later():\n    import helper\n", "warning"),
        ("import os\n", None),
    ],
)
def test_a_broken_module_is_an_error_only_if_it_is_surely_imported(syntax, script, severity):
    files = {"helper.py": "def f(:\n", "package/__init__.py": "", "package/inner.py": "import helper\n"}
    found = syntax(script, files)
    assert [each.severity for each in found] == [severity] * bool(severity)
    assert all("helper.py, line 1" in each.message for each in found)


@pytest.mark.parametrize(
    ("source", "errors"),
    [
        (b"\xef\xbb\xbfx = '\xc3\xa9'\r\n", 0),
        (b"# coding: latin-1\nx = '\xe9'\n", 0),
        (b"# coding: latin-1\nx = '\xe9'\n" + MATCH.encode(), 1),
        (b"x = '\xe9'\n", 1),
        (b"# coding: nonsense\n", 1),
        ("x = 1\n".encode("utf-16"), 1),
    ],
)
def test_encodings_are_read_as_python_reads_them(tmp_path, source, errors):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "train.py").write_bytes(source)
    job = draft(make_spec({"script": tmp_path / "own" / "train.py", **PY38}))
    assert [each.severity for each in findings(job)] == ["error"] * errors


def test_on_slurm_the_users_interpreter_counts_unless_there_is_an_image(syntax, tmp_path):
    old = write(tmp_path / "python", "#!/bin/sh\necho Python 3.9.1\n")
    old.chmod(0o755)
    (finding,) = syntax(MATCH, backend="slurm", python=str(old))
    assert finding.severity == "error" and "the job has Python 3.9" in finding.message
    assert not syntax(MATCH, backend="slurm", python=str(old), image="example.com/mine:1")
