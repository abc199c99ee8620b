import codecs

import pytest

from sm_launch import JobError
from sm_launch.config.layers import combine
from sm_launch.prepare import prepare
from tests.support import write


def arguments(tmp_path, text, script="", **flags):
    write(tmp_path / "train.py", script)
    return prepare(combine(write(tmp_path / "job.yaml", text), flags)).plan.arguments


def test_values_stay_as_typed(tmp_path):
    text = """
    script: train.py
    hyperparameters:
      lr: 3e-5
      id: 007
      version: 1.10
      mode: off
      path: ${X}
      day: 2024-01-02
      left_out: null
      word: "null"
      layers: [1, 02, a b]
      config: {a: [1.10, null, True], b: 007, c: "1"}
      floor: -1e-5
    """
    assert arguments(tmp_path, text) == [
        *["--lr", "3e-5", "--id", "007", "--version", "1.10", "--mode", "off", "--path", "${X}", "--day", "2024-01-02"],
        *["--word", "null", "--layers", "1", "02", "a b"],
        *["--config", '{"a": [1.10, null, true], "b": "007", "c": "1"}', "--floor=-1e-5"],
    ]


def test_switches_are_found_in_the_script_and_its_modules(tmp_path):
    write(tmp_path / "lib" / "__init__.py", "from .options import add")
    write(tmp_path / "lib" / "options.py", "def add(p): p.add_argument('--deep', action='store_true')")
    script = """
    import argparse, click, lib
    parser.add_argument("--fp16", action="store_true")
    parser.add_argument("--debug", action="store_true")
    parser.add_argument("--cache", action=argparse.BooleanOptionalAction)
    parser.add_argument("--shuffle", type=str)
    parser.add_argument("-n", type=int)
    click.option("--loud/--soft")
    """
    options = "{fp16: true, debug: false, cache: false, shuffle: false, deep: True, n: 3, loud: false, m: 1}"
    assert arguments(tmp_path, f"script: train.py\nhyperparameters: {options}", script) == [
        *["--fp16", "--no-cache", "--shuffle", "false", "--deep", "-n", "3", "--soft", "--m", "1"]
    ]


def test_flags_outrank_set_which_outranks_the_file(tmp_path):
    file = write(tmp_path / "job.yaml", "nodes: 4\nspot: true\nmax_run: 5\nhyperparameters: {a: 1, b: 2, c: 3, d: 4}")
    settings = ["nodes=3", "max_run=6", "hyperparameters.b=[5, 6]", "hyperparameters.c=null", "launcher.join_timeout=7"]
    spec = combine(file, {"nodes": 2, "spot": False, "role": None, "hyperparameters": {"a": "007"}}, settings)
    assert (spec.nodes, spec.spot, spec.max_run, spec.launcher.join_timeout) == (2, False, 6, 7)
    assert spec.hyperparameters == {"a": "007", "b": ("5", "6"), "c": None, "d": "4"}


def test_paths_are_taken_from_the_files_folder(tmp_path, monkeypatch):
    write(tmp_path / "jobs" / "src" / "deep" / "train.py", "")
    data = write(tmp_path / "jobs" / "rows.txt", "x")
    file = write(tmp_path / "jobs" / "job.yaml", "source_dir: src\nscript: deep/train.py\ndata: {train: rows.txt}")
    monkeypatch.chdir(tmp_path)
    plan = prepare(combine(file.relative_to(tmp_path), {})).plan
    assert (plan.source_dir, plan.script) == (str(tmp_path / "jobs" / "src"), "deep/train.py")
    assert plan.channels == {"train": str(data)}


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("\n", "\r\n").encode(),
    ],
)
def test_files_as_editors_save_them(tmp_path, encode):
    (tmp_path / "job.yaml").write_bytes(encode("nodes: 2\nhyperparameters:\n  <<: {a: 1}\n  text: café\n"))
    assert combine(tmp_path / "job.yaml", {}).hyperparameters == {"a": "1", "text": "café"}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}, *a{i - 1}, *a{i - 1}]\n" for i in range(1, 15))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nodes: 1\ninstnace: x", r"no job key instnace \(.*job.yaml, line 2\). Did you mean instance\?"),
        ("launcher: {join_timout: 1}", "Did you mean join_timeout"),
        ("\nnodes: many", r"nodes cannot be 'many' \(.*line 2\)"),
        ("nodes: 0", "greater than or equal to 1"),
        ("nodes: 1\nnodes: 2", "line 2, sets nodes a second time"),
        ("a: b: c", "line 1, is not valid YAML"),
        ("a: 1\n---\nb: 2", "is not valid YAML"),
        ("- a", "not a mapping"),
        ("# nothing", "is empty"),
        ("hyperparameters: [a]", "Give a mapping"),
        ("hyperparameters: {--lr: 1}", "no leading dash"),
        ('hyperparameters: {a: "x\\0"}', "NUL"),
        ("hyperparameters: {a: " + "x" * 100_001 + "}", "over 100,000 bytes"),
        ("environment: {A-B: 1}", "a variable's name"),
        ("script: !!python/object/apply:os.getcwd []", "has the tag"),
        ("a: &a [*a]", "nests deeper than 20"),
        ("a: " + "[" * 50_000, "nests deeper than 20"),
        ("#" * 300_000, "over 256 KiB"),
        (BOMB, "limit of 20,000 values"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(JobError, match=message):
        combine(write(tmp_path / "job.yaml", text), {})


def test_a_script_is_not_taken_for_a_job_file(tmp_path):
    with pytest.raises(JobError, match="is a script, not a job file"):
        combine(write(tmp_path / "train.py", "print(1)"), {})
