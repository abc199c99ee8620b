import pytest

from sm_launch import JobError
from sm_launch.prepare import prepare
from sm_launch.spec import make_spec
from tests.support import write

SWITCH = "parser.add_argument('--compile', action='store_true')"
CHOICES = "parser.add_argument('--compile', choices=['default', 'max-autotune'])"
ACCELERATE = {"ACCELERATE_DYNAMO_BACKEND": "inductor"}


@pytest.fixture
def plan(tmp_path):
    def make(source=None, **job):
        script = None if source is None else write(tmp_path / "train.py", source)
        return prepare(make_spec({"script": script, "compile": True, **job})).plan

    return make


def test_the_built_in_trainer_gets_its_option(plan):
    assert plan().options["torch_compile"] == "true"
    assert "torch_compile" not in plan(compile=False).options


@pytest.mark.parametrize(
    ("source", "arguments", "environment"),
    [
        (SWITCH, ["--compile"], {}),
        ("parser.add_argument('--torch-compile', type=int)", ["--torch-compile", "1"], {}),
        ("import transformers as t\nt.HfArgumentParser(t.Seq2SeqTrainingArguments)", ["--torch_compile", "true"], {}),
        ("from transformers import TrainingArguments\nTrainingArguments('out')", [], ACCELERATE),
        ("from accelerate import Accelerator\nAccelerator()", [], ACCELERATE),
    ],
)
def test_a_script_gets_what_it_can_take(plan, source, arguments, environment):
    made = plan(source)
    assert (made.arguments, made.environment, made.findings) == (arguments, environment, ())


def test_a_scripts_own_choice_stands(plan):
    assert plan(CHOICES, hyperparameters={"compile": "max-autotune"}).arguments == ["--compile", "max-autotune"]
    assert "changes nothing" in plan("import torch\ntorch.compile(model)").findings[0].message


@pytest.mark.parametrize(
    ("source", "job", "message"),
    [
        (None, {"smtc": True}, "two compilers"),
        (None, {"instance": "ml.p2.xlarge"}, "needs torch 2"),
        (None, {"hyperparameters": {"torch_compile": False}}, "turns it off"),
        (CHOICES, {}, "Add --hp compile=CHOICE"),
        ("import re, torch\nre.compile('a')", {}, "cannot reach"),
    ],
)
def test_refusals(plan, source, job, message):
    with pytest.raises(JobError, match=message):
        plan(source, **job)
