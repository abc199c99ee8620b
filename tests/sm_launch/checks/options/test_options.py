"""The options check through a whole review. analysis/test_against_parsers.py tests its verdicts."""

import dataclasses
import io
import sys
from pathlib import Path

import pytest

from sm_launch.analysis.training_arguments_table import RELEASES
from sm_launch.catalog.images import TRAINING_IMAGES
from sm_launch.checks import options
from sm_launch.checks.review import review
from sm_launch.config.layers import combine
from sm_launch.console import Console
from sm_launch.planning.draft import draft
from sm_launch.spec import Origin, make_spec
from tests import real_training_arguments
from tests.support import ROOT, write

G5 = {"instance": "ml.g5.xlarge"}
PLAIN = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--learning_rate", type=float, default=1e-3)
parser.add_argument("--epochs", type=int, required=True)
parser.add_argument("--optimizer", choices=["adam", "sgd"])
parser.add_argument("--shuffle", type=bool)
parser.add_argument("--dry-run", action="store_true")
parser.add_argument("--local_rank", type=int, required=True)
args = parser.parse_args()
"""
HF = """
from transformers import HfArgumentParser, TrainingArguments
HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
"""


@pytest.fixture
def said(check):
    def run(script, given, files=None, **keys):
        found = check(script, files, hyperparameters=given, **keys)
        return [str(each) for each in found if each.check in ("options", "bool-option")]

    return run


@pytest.mark.parametrize(
    ("wrong", "right", "text"),
    [
        (
            {"learning_rte": "1"},
            {"learning_rate": "1"},
            "train.py has no option --learning_rte. Did you mean --learning_rate?",
        ),
        ({"dry_run": "true"}, {"dry-run": "true"}, "Did you mean --dry-run?"),
        ({"epochs": None}, {}, "needs the option --epochs (train.py, line 5). Add --hp epochs=VALUE."),
        ({"epochs": "1e3"}, {"epochs": "1000"}, "takes a whole number, not '1e3' (train.py, line 5). Write 1000."),
        ({"learning_rate": "fast"}, {"learning_rate": "-1e-5"}, "takes a number, not 'fast'"),
        (
            {"optimizer": "adamw"},
            {"optimizer": "adam"},
            "takes adam, sgd, not 'adamw' (train.py, line 6). Did you mean adam?",
        ),
        ({"epochs": ["1", "2"]}, {"epochs": ["1"]}, "takes one value, not 2"),
        ({"dry-run": "yes"}, {"dry-run": "false"}, "is a switch"),
        ({"l": "1"}, {"le": "1"}, "is short for several options"),
        ({"shuffle": "False"}, {"shuffle": "True"}, "so 'False' would arrive as true"),
        ({"shuffle": "0"}, {"shuffle": ""}, "[bool-option]"),
        ({"maker_x": "1"}, {"sagemaker_x": "1"}, "has no option"),
    ],
)
def test_a_mistake_is_refused_and_its_twin_passes(said, wrong, right, text):
    (line,) = said(PLAIN, {"epochs": "1", **wrong})
    assert line.startswith("error: ") and text in line
    assert said(PLAIN, {"epochs": "1", **right}) == []


def test_all_mistakes_come_at_once_and_each_check_can_be_turned_off(said):
    given = {"learning_rte": "1", "shuffle": "false", "optimizer": "x"}
    assert len(said(PLAIN, given)) == 4
    assert len(said(PLAIN, given, skip_checks=["bool-option"])) == 3
    assert len(said(PLAIN, given, skip_checks=["options"])) == 1


def test_the_job_files_line_is_named(tmp_path):
    keys = {"script": write(tmp_path / "train.py", PLAIN), "hyperparameters": {"epochs": "1", "learning_rte": "1"}}
    job = draft(make_spec(keys, {"hyperparameters.learning_rte": Origin("job file", "job.yaml, line 9")}))
    assert [str(each) for each in options.findings(job)] == [
        "error: train.py has no option --learning_rte (job.yaml, line 9). Did you mean --learning_rate? [options]"
    ]


def test_an_option_that_may_still_come_is_not_missing(tmp_path):
    job = draft(make_spec({"script": write(tmp_path / "train.py", PLAIN)}))
    assert len(list(options.findings(job))) == 1
    assert not list(options.findings(dataclasses.replace(job, is_complete=False)))
    assert not list(options.findings(dataclasses.replace(job, deferred=frozenset({"epochs"}))))
    (typo,) = options.findings(dataclasses.replace(job, deferred=frozenset({"epochs", "shufle"})))
    assert typo.fix == "Did you mean --shuffle?"


HYDRA = "import hydra\n@hydra.main(config_name='config')\ndef main(cfg): pass\nmain()"
UNTRACED = {
    "hydra": "import sys\nsys.argv[1:] = as_overrides(sys.argv)\n" + HYDRA,
    "fire": "import fire\ndef main(epochs=1): pass\nfire.Fire(main)",
    "absl": "from absl import app, flags\nflags.DEFINE_integer('epochs', 1, '')\napp.run(print)",
    "tyro": "import tyro, dataclasses\n@dataclasses.dataclass\nclass A:\n  epochs: int\ntyro.cli(A)",
    "argv": "import sys\nprint(sys.argv[sys.argv.index('--epochs') + 1])",
    "SM_HPS": "import json, os\nprint(json.loads(os.environ['SM_HPS'])['epochs'])",
    "SM_HP": "import os, argparse\nargparse.ArgumentParser().parse_known_args()\nos.environ['SM_HP_EPOCHS']",
    "library": "import argparse, lib\np = argparse.ArgumentParser()\n"
    "p.add_argument('--epochs')\nlib.add(p)\np.parse_args()",
    "known": "import argparse\np = argparse.ArgumentParser()\np.add_argument('--epochs')\np.parse_known_args()",
    "trl": "import trl\np = trl.TrlParser(trl.SFTConfig)\np.add_argument('--epochs')\np.parse_args_and_config()",
}


@pytest.mark.parametrize("style", UNTRACED)
def test_where_nothing_is_certain_an_option_found_nowhere_gets_a_warning(said, style):
    files = {"config.yaml": "epochs: 1\n"}
    assert said(UNTRACED[style], {"epochs": "3"}, files) == []
    (line,) = said(UNTRACED[style], {"epocs": "3"}, files)
    assert line.startswith("warning: ") and "Did you mean --epochs?" in line


def test_hydra_takes_overrides_and_no_options(said):
    (line,) = said(HYDRA, {"epochs": "3"}, {"config.yaml": "epochs: 1\n"})
    assert line.startswith("warning: ") and "refuses --epochs" in line and "-- epochs=VALUE" in line
    assert said(HYDRA, {"config-name": ["config", "epochs=3"]}) == []
    assert said(HYDRA, {}, arguments=["epochs=3"]) == []


TRL = """
from peft import LoraConfig
from trl import DPOConfig, ModelConfig, ScriptArguments, TrlParser
TrlParser((ScriptArguments, DPOConfig, ModelConfig, LoraConfig)).parse_args_and_config()
"""


def test_no_field_of_trl_or_peft_gets_an_alarm(said):
    import peft
    import transformers
    import trl

    names = "ScriptArguments ModelConfig DatasetMixtureConfig SFTConfig DPOConfig GRPOConfig RLOOConfig RewardConfig"
    classes = [peft.LoraConfig, *(getattr(trl, name) for name in names.split())]
    stock = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    fields = {field.name for each in classes for field in dataclasses.fields(each)} - stock
    assert "lora_r" in fields and len(fields) > 150
    assert said(TRL, dict.fromkeys(sorted(fields), "1")) == []


@pytest.mark.parametrize(("wrong", "right"), [("learning_rte", "learning_rate"), ("lora_alpa", "lora_alpha")])
def test_a_slip_in_a_trl_job_is_still_found(said, wrong, right):
    (line,) = said(TRL, {wrong: "1"})
    assert f"Did you mean --{right}?" in line


def test_a_script_that_only_a_newer_python_reads_is_not_passed_in_silence(said):
    script = PLAIN + "type Number = int\n"
    (line,) = said(script, {"epochs": "1", "epocs": "1"}, pytorch_version="2.8", **G5)
    assert ("has no option" if sys.version_info >= (3, 12) else "its options are not checked") in line


def test_a_switch_that_only_the_trace_finds_is_passed_as_one(tmp_path):
    loop = "import argparse\np = argparse.ArgumentParser()\nfor n in 'a b'.split():\n"
    loop += "  p.add_argument(f'--use_{n}', action='store_true')\np.parse_args()"
    keys = {"script": write(tmp_path / "train.py", loop), "hyperparameters": {"use_a": "true", "use_b": "false"}}
    assert draft(make_spec(keys)).plan.arguments == ["--use_a"]


def test_a_name_from_another_release_is_an_error_only_if_the_release_is_certain(said):
    given = {"evaluation_strategy": "epoch", "output_dir": "x"}
    (line,) = said(HF, given, **G5)
    assert line.startswith("error: ") and "5.3.0" in line and "There it is --eval_strategy." in line
    assert said(HF, given, {"requirements.txt": "datasets>=2  # fine\n"}, **G5) == [line]
    assert said(HF, given, transformers_version="4.36", **G5) == []
    assert said(HF, given, {"requirements.txt": "transformers == 4.36.0\n"}, **G5) == []
    doubtful = [
        said(HF, given, {"requirements.txt": "transformers<4.50\n"}, **G5),
        said(HF, given, {"requirements.txt": "-r more.txt\n", "more.txt": "trl\n"}, **G5),
        said(HF, given, image="123456789012.dkr.ecr.us-east-1.amazonaws.com/own:1", **G5),
        said(HF, given, {"setup.py": ""}, **G5),
        said("import os\nos.system('pip install -q transformers==4.36.0')" + HF, given, **G5),
        said(HF, given),
    ]
    assert [line[:8] for (line,) in doubtful] == ["warning:"] * 6


def test_on_slurm_the_release_is_certain_only_without_an_image(said):
    given, files = {"eval_strategy": "epoch", "output_dir": "x"}, {"requirements.txt": "transformers==4.36.0\n"}
    assert [line[:6] for line in said(HF, given, files, backend="slurm")] == ["error:"]
    for script, wrong in ((HF, given), (HF, {"learning_rte": "1"}), (None, {"learning_rte": "1"})):
        (line,) = said(script, wrong, files, backend="slurm", image="example.com/own:1")
        assert line.startswith("warning: ")


def test_an_example_from_a_newer_release_is_refused(check):
    def found(least, *files, module="transformers.utils"):
        script = f"from {module} import check_min_version\ncheck_min_version('{least}')\n"
        return [str(each) for each in check(script, *files, **G5) if each.check == "imports"]

    (line,) = found("5.4.0.dev0")
    assert line.startswith("error: train.py, line 2 needs Transformers 5.4.0.dev0, and this job gets 5.3.0.")
    assert found("5.3.0") == found("6.0", module="diffusers.utils") == []
    assert found("5.4.0.dev0", {"requirements.txt": "transformers>=5.4\n"}) == []


def test_old_releases_need_an_output_dir_and_take_no_dashes(said):
    assert said(HF, {"learning-rate": "1"}, **G5) == []
    dashes, missing = said(HF, {"learning-rate": "1"}, transformers_version="4.36", **G5)
    assert "Did you mean --learning_rate?" in dashes and "--hp output_dir=/opt/ml/model" in missing


@pytest.mark.parametrize(
    ("wrong", "right", "text"),
    [
        ({"learning_rte": "1"}, {"learning_rate": "1"}, "no option --learning_rte. Did you mean --learning_rate?"),
        ({"max_steps": "1.5"}, {"max_steps": "1e3"}, "takes a whole number"),
        ({"fast_path": "maybe"}, {"fast_path": "false"}, "takes auto, on, off"),
        ({"lr_scheduler_type": "cosin"}, {"lr_scheduler_type": "cosine"}, "Did you mean cosine?"),
        ({"evaluation_strategy": "epochs"}, {"evaluation_strategy": "epoch"}, "Did you mean epoch?"),
        ({"optim": "adam"}, {"optim": "adamw_hf"}, "has no optim 'adam'"),
        ({"push_to_hub": "true"}, {"push_to_hub": "false"}, "does not support"),
        ({"no_cuda": "true", "use_cpu": "false"}, {"no_cuda": "true", "use_cpu": "true"}, "are one option"),
    ],
)
@pytest.mark.parametrize("place", [{}, G5, {**G5, "smtc": True}])
def test_the_built_in_trainers_options(wrong, right, text, place):
    (finding,) = options.findings(draft(make_spec({"hyperparameters": wrong, **place})))
    assert finding.severity == "error" and text in str(finding)
    assert not list(options.findings(draft(make_spec({"hyperparameters": right, **place}))))


@pytest.mark.parametrize(
    "script",
    [
        "x = " + " + ".join(["1"] * 2000),
        "a = [1]\n" + "a = [a, a]\n" * 60 + "print(str(a)); f(a)",
        "s = 'ab'\n" + "s = s + s\n" * 80 + "t = s.replace('', s) * 10**10; u = '%999999999999d' % 1",
        "def f0(): pass\n" + "".join(f"def f{n + 1}(): f{n}(); f{n}(); f{n}(); f{n}()\n" for n in range(11)) + "f11()",
        "class C0: pass\n" + "".join(f"class C{n + 1}(C{n}, C{n}): pass\n" for n in range(60)),
        "for a in range(10**12):\n for b in range(400):\n  for c in range(400):\n   for d in range(400): pass",
        "import argparse\np = argparse.ArgumentParser(parents=3)\np.add_argument(); p.add_argument('', 1, nargs=-1)\n"
        "p.add_argument('--x', nargs=0, choices={}); p.parse_args(*p)",
        "p.add_argument('--compile', help=" + " + ".join(["'a'"] * 400) + ")",
        "from . import x\nfrom .... import y\nclass A:\n def __call__(self): self()\nA()()",
    ],
    ids=range(9),
)
def test_no_script_makes_it_crash_or_hang(said, script):
    assert [line for line in said(script, {"x": "1"}) if line.startswith("error")] == []


def test_the_example_passes():
    script = Path(__file__).parents[4] / "examples" / "ddp" / "train.py"
    keys = {"script": str(script), "hyperparameters": {"steps": "3", "quiet": "true", "global_btach": "8"}}
    job = review(draft(make_spec(keys), "check"), Console(io.StringIO()))
    assert [each.fix for each in job.plan.findings] == ["Did you mean --global_batch?"]


def test_the_table_has_every_image_and_agrees_with_the_installed_release():
    assert {image.transformers for image in TRAINING_IMAGES} - {None} < set(RELEASES)
    real_training_arguments.assert_table_agrees(real_training_arguments.describe())


def test_the_dpo_example_gets_no_finding():
    spec = combine(ROOT / "examples" / "dpo" / "job.yaml", {})
    assert review(draft(spec, "check"), Console(io.StringIO())).plan.findings == ()
