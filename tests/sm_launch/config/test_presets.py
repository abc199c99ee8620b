import json

import pytest

from sm_launch import JobError, JobSpec
from sm_launch.cli.job_commands import presets, show_plan
from sm_launch.config.layers import combine
from sm_launch.config.preset_files import OURS
from sm_launch.prepare import prepare
from tests.support import ROLE, ROOT, write

SCALES = ("single-gpu", "single-node", "multi-node")
TOO_LARGE = {(name, "single-gpu") for name in ("sft-opt-6.7b", "sft-opt-66b", "sft-llama-7b", "sft-llama2-7b")}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plan_of(spec):
    return prepare(spec, purpose="check").plan


@pytest.mark.parametrize("name", sorted(path.stem for path in OURS.iterdir() if path.stem not in SCALES))
def test_every_preset_passes_at_each_scale_or_says_what_would_fit(name, tmp_path):
    row = {"prompt": "a", "completion": "b"} if name.startswith("sft") else {"text": "a b"}
    flags = {"data": {"train": write(tmp_path / "rows.jsonl", f"{json.dumps(row)}\n" * 50)}, "role": ROLE}
    flags |= {"backend": "sagemaker", "task": "sft" if name == "sft-lora" else None}
    if name == "sft-llama2-7b":
        with pytest.raises(JobError, match="is gated"):
            plan_of(combine(None, flags, (), [f"{name},single-node"]))
        flags["secrets"] = {"HF_TOKEN": "hub"}
    for scale in SCALES:
        spec = combine(None, flags, (), [f"{name},{scale}"])
        assert combine(spec, {}) == spec
        if (name, scale) in TOO_LARGE:
            with pytest.raises(JobError, match=r"no ZeRO stage fits.* Try .*--instance ml\."):
                plan_of(spec)
        else:
            assert plan_of(spec).nodes == (2 if scale == "multi-node" else 1)


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("lm-small", "16 512 8 2048 128 0.1 None None"),
        ("lm-large", "18 1024 16 4096 384 0.2 true None"),
        ("lm-huge", "54 1024 16 4096 384 0.2 true 18"),
    ],
)
def test_the_language_models_sizes(name, row):
    spec = combine(JobSpec(extends=name), {})
    keys = "num_layers hidden_size num_heads inner_size max_seq_length dropout fp16 freeze_below".split()
    assert [str(spec.hyperparameters.get(key)) for key in keys] == row.split()
    assert spec.spot


@pytest.mark.parametrize(
    ("file", "words"),
    [("no-dropout", "--dropout 0 --dropatt 0"), ("source-code", "--mem_len 128"), ("job", "--mem_len 64")],
)
def test_the_transformer_xl_example(file, words):
    plan = plan_of(combine(ROOT / "examples" / "transformer-xl" / f"{file}.yaml", {}, ["nodes=4"], ["multi-node"]))
    assert words in " ".join(plan.arguments)
    assert plan.arguments[-5:] == ["--fp16", "--lr", "0.008", "--eta_min", "0.0008"]


def test_the_order_of_layers(tmp_path, home):
    def layer(path, letters, extends="null"):
        return write(path, f"extends: {extends}\nhyperparameters: {dict.fromkeys(letters, path.stem)}")

    layer(home / "presets" / "base.yaml", "abcdefgh")
    layer(tmp_path / "presets" / "left.yml", "bcdefgh", "base")
    layer(tmp_path / "jobs" / "right.yaml", "cdefgh", "base")
    layer(tmp_path / "else" / "named.yaml", "defgh", "base")
    layer(tmp_path / "presets" / "later.yaml", "efgh")
    file = layer(tmp_path / "jobs" / "job.yaml", "fgh", "[left, right]")
    settings = ["hyperparameters={g: set, h: set}"]
    spec = combine(file, {"hyperparameters": {"h": "flag"}}, settings, ["later,else/named.yaml", "later"])
    assert list(spec.hyperparameters.values()) == "base left right named later job set flag".split()


def test_a_preset_that_is_named_outranks_one_that_extends_it(tmp_path):
    assert combine(write(tmp_path / "job.yaml", "extends: multi-node"), {}, (), ["single-node"]).nodes == 1
    assert combine(None, {}, (), ["lm-small,lm-large"]).scale_lr.base_lr == 0.00025


def test_extends_is_a_key_like_any_other(tmp_path):
    file = write(tmp_path / "job.yaml", "extends: lm-small")
    expected = combine(file, {}).model_dump()
    assert expected["hyperparameters"]["num_layers"] == "16"
    assert combine(None, {"extends": OURS / "lm-small.yaml"}).model_dump() == expected
    assert combine(None, {}, ["extends=[lm-small]"]).model_dump() == expected
    assert combine(file, {}, ["extends=null"]).task is None


def test_null_removes(tmp_path):
    write(tmp_path / "under.yaml", "extends: lm-small\ntags: {a: 1, b: 2}\nlauncher: {join_timeout: 5}")
    text = "extends: under\ntags: {a: null}\nlauncher: {join_timeout: null}\nspot: null\nnccl: {rings: null}"
    spec = combine(write(tmp_path / "job.yaml", text), {}, ["scale_lr=null", "hyperparameters.dropout=null"])
    assert (spec.tags, spec.launcher, spec.scale_lr) == ({"b": "2"}, JobSpec().launcher, None)
    plan = plan_of(spec)
    assert (plan.environment, "--dropout" in plan.arguments) == ({}, False)


def test_paths_are_from_each_files_own_folder_and_a_preset_may_take_our_name(tmp_path):
    write(tmp_path / "presets" / "lm-small.yaml", "extends: lm-small\ndata: {train: a.txt}\ninputs: {checkpoint: b}")
    spec = combine(write(tmp_path / "jobs" / "job.yaml", "extends: ../presets/lm-small.yaml"), {})
    assert spec.task == "causal-lm"
    assert [spec.data["train"], spec.inputs["checkpoint"]] == [
        f"{tmp_path}/jobs/../presets/{n}" for n in ("a.txt", "b")
    ]


def test_only_the_user_sends_a_job_to_sagemaker():
    spec = combine(None, {"role": ROLE}, ["nodes=3"], ["single-node"])
    plan = plan_of(spec)
    assert (plan.backend, plan.nodes, plan.rehearsal.hosts) == ("local", 3, 2)
    assert plan_of(combine(spec, {"instance": "ml.g5.xlarge"})).backend == "sagemaker"
    assert plan_of(combine(spec, {"backend": "sagemaker"})).backend == "sagemaker"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("max_steps=4", {"max_steps": "4", "warmup_ratio": "0.01"}),
        ("max_tokens=null num_train_epochs=1", {"num_train_epochs": "1", "warmup_ratio": "0.01"}),
        ("max_steps=4 warmup_steps=1", {"max_steps": "4", "warmup_steps": "1"}),
        ("max_steps=4 warmup_tokens=null", {"max_steps": "4"}),
        ("max_tokens=5000", {"max_tokens": "5000", "warmup_tokens": "50"}),
        ("max_tokens=9e9", {"max_tokens": "9e9", "warmup_tokens": "18000000"}),
    ],
)
def test_another_length_takes_the_presets_place(settings, expected):
    options = combine(None, {}, [f"hyperparameters.{each}" for each in settings.split()], ["lm-small"]).hyperparameters
    lengths = {key: value for key, value in options.items() if key.endswith(("tokens", "steps", "epochs", "up_ratio"))}
    assert {key: value for key, value in lengths.items() if value} == expected


def test_precision_frozen_layers_and_the_floor_give_way():
    given = {"bf16": True, "num_layers": 6, "lr_scheduler_type": "linear"}
    options = combine(None, {"hyperparameters": given}, (), ["lm-huge"]).hyperparameters
    assert [options.get(key) for key in ("fp16", "freeze_below", "min_lr_ratio")] == [None, "2", None]


CHAIN = {f"p{number}": f"extends: p{number + 1}" for number in range(20)}
MANY = {f"p{number}": "nodes: 1" for number in range(70)}


@pytest.mark.parametrize(
    ("job", "files", "message"),
    [
        ("extends: a", {"a": "extends: b", "b": "extends: a"}, r"cycle: \S*job.yaml -> \S*a.yaml -> \S*b.yaml -> \S*a"),
        ("extends: job", {}, "cycle"),
        ("\nextends: lm-smal", {}, r"no preset lm-smal \(.*line 2\). Did you mean lm-small\?"),
        ("extends: mine.yml", {"mine": "nodes: 1"}, "no preset file .* Did you mean mine.yaml"),
        ("extends: " + "x" * 5000, {}, "no preset xxx"),
        ("extends: {a: b}", {}, "extends cannot be"),
        ("extends: a", {"a": "\ninstnace: x"}, r"no job key instnace \(preset .*a.yaml, line 2\)"),
        ("extends: p0", CHAIN, "16 deep"),
        (f"extends: {list(MANY)}", {}, "at most 64 presets"),
        (f"extends: {[*list(MANY)[:40], 'a']}", {**MANY, "a": f"extends: {list(MANY)[40:]}"}, "at most 64 presets"),
        ("extends: lm-small\nscript: train.py", {}, r"task \(preset lm-base, line 2\) is for the built-in trainer"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_layers_are_refused_with_their_cause(job, files, message, tmp_path):
    for name, text in files.items():
        write(tmp_path / f"{name}.yaml", text)
    with pytest.raises(JobError, match=message):
        combine(write(tmp_path / "job.yaml", job), {})


def test_a_dry_run_shows_each_values_layer_and_no_secret(tmp_path, capsys):
    file = write(tmp_path / "job.yaml", "extends: lm-small\nenvironment: {HF_TOKEN: not-to-be-seen}")
    show_plan(combine(file, {"max_run": 60}, ["hyperparameters.dropout=0"]), as_json=True)
    out, err = capsys.readouterr()
    expected = {
        "task": "preset lm-base, line 2",
        "hyperparameters.num_layers": "preset lm-small, line 5",
        "environment.HF_TOKEN": f"{file}, line 2",
        "hyperparameters.dropout": "--set",
        "max_run": "a flag",
        "hyperparameters.learning_rate": "scale_lr",
    }
    assert expected.items() <= json.loads(out)["plan"]["origins"].items()
    assert "hyperparameters.num_layers: 16 preset lm-small, line 5" in " ".join(err.split())
    assert "not-to-be-seen" not in out + err


def test_the_list_has_ours_and_the_users(tmp_path, home, capsys):
    write(tmp_path / "presets" / "mine.yaml", "# My data.\n# More.\nnodes: 1")
    write(home / "presets" / "lm-small.yaml", "nodes: 1")
    presets(as_json=True)
    found = {each["name"]: each for each in json.loads(capsys.readouterr().out)["presets"]}
    assert found["mine"]["description"] == "My data."
    assert [found[name]["built_in"] for name in ("mine", "lm-small", "lm-large")] == [False, False, True]
    assert all(each["description"] for each in found.values() if each["built_in"])


def test_a_job_file_is_no_preset_whatever_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = write(tmp_path / "preset 1.yaml", "instance: ml.g5.xlarge\nhyperparameters: {max_steps: 5}")
    spec = combine(file.relative_to(tmp_path), {"hyperparameters": {"num_train_epochs": "1"}})
    assert (spec.backend, spec.hyperparameters["max_steps"]) == (None, "5")
