"""A script's own command line, after ``--``."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sm_launch.config.layers import combine
from sm_launch.console import Console
from sm_launch.entry_points.shared.arguments import options_of, to_words
from sm_launch.errors import JobError
from sm_launch.prepare import prepare
from tests.support import PROBE, sm_launch, write

SCRIPT = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("file")
parser.add_argument("--lr", type=float)
parser.add_argument("-n", type=int)
parser.add_argument("--fast", action="store_true")
parser.parse_args()
"""
WORDS = ["--a", "--b", "--a=1", "-n", "-n3", "--", "-", "-1e-5", "", "x=1", "two words", "--not an option", "--b="]


@given(st.lists(st.sampled_from(WORDS)))
def test_every_word_keeps_its_spelling_and_its_place(words):
    assert to_words(json.loads(json.dumps(options_of(words))), {}, words) == words


def test_the_script_gets_its_command_line_and_sm_launch_takes_none_of_it(tmp_path, home):
    words = ["fit", "--name", "a b", "--do_train", "--x=false", "--tag", "1", "-n3", "--tag", "$HOME", "--help", "-1"]
    result = sm_launch("train", write(tmp_path / "train.py", PROBE), "--hp", "more=1", "--", *words)
    assert result.returncode == 0, result.stderr
    seen = json.loads(next(home.rglob("algo-1-0.json")).read_text())
    assert seen["argv"] == [*words, "--more", "1"]
    assert seen["env"]["SM_HP_NAME"] == "a b"


@pytest.fixture
def planned(tmp_path):
    script = write(tmp_path / "train.py", SCRIPT)
    return lambda file=None, **flags: prepare(combine(file, {"script": script, **flags}), Console(), "check").plan


def test_it_outranks_the_job_file_and_gives_way_to_hp(planned, tmp_path):
    file = write(tmp_path / "job.yaml", "arguments: in.txt --lr=1 --fast\n")
    assert planned(file).arguments == ["in.txt", "--lr=1", "--fast"]
    assert planned(file, arguments=["b.txt", "--lr", "2"]).arguments == ["b.txt", "--lr", "2", "--fast"]
    plan = planned(file, hyperparameters={"lr": "3", "fast": "false"})
    assert plan.arguments == ["in.txt", "--lr", "3"]
    assert planned(arguments=["in.txt", "-n3", "--fast"]).findings == ()


@pytest.mark.parametrize("options", ["--lr 1", "--lr=1", "--lr 1 --fast"])
def test_a_positional_word_after_an_option_is_not_its_value(planned, options):
    assert planned(arguments=f"{options} in.txt").findings == ()
    plan = planned(arguments=f"{options} in.txt", hyperparameters={"lr": "3", "fast": "false"})
    assert plan.arguments == ["--lr", "3", "in.txt"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("in.txt --lrr 1", "Did you mean --lr?"),
        ("in.txt --lr", "takes one value, not 0"),
        ("--lr 1", "needs the positional argument file"),
        ("api_key=hf_" + "aB3x" * 9, "holds a token"),
        ("in.txt 'open", "No closing quotation"),
    ],
)
def test_its_mistakes_are_found(planned, arguments, cause):
    with pytest.raises(JobError) as refused:
        planned(arguments=arguments)
    assert cause in str(refused.value) and "aB3x" not in str(refused.value)


def test_the_built_in_trainer_takes_its_options_so(planned):
    assert planned(script=None, arguments=["--max_steps", "7"]).options["max_steps"] == "7"
    with pytest.raises(JobError, match="Put a script's name before the --"):
        planned(script=None, arguments=["train.py"])
