import argparse
import json
import shlex

from hypothesis import example, given
from hypothesis import strategies as st

from sm_launch.config.layers import combine
from sm_launch.entry_points.manifest import MANIFEST, Manifest, read_manifest
from sm_launch.entry_points.shared.arguments import from_toolkit, mirror, overridden, to_words
from tests.support import AWKWARD, write

numbers = st.from_regex(r"-?[0-9]{1,20}(\.[0-9]{1,20})?([eE][-+]?[0-9]{1,3})?", fullmatch=True)
words = st.sampled_from(["true", "False", "null", "NaN", "-", "--x", "=", "a=b", '"quoted"'])
# argparse itself drops a value of exactly "--".
values = (st.text(st.characters(codec="utf-8", exclude_characters="\0")) | numbers | words).filter(lambda v: v != "--")
options = st.dictionaries(st.from_regex(r"[a-g][a-z0-9_]{0,8}", fullmatch=True), values, max_size=6)


@given(options)
@example(AWKWARD)
def test_any_text_reaches_argparse_unchanged(tmp_path_factory, given_options):
    folder = tmp_path_factory.mktemp("bundle")
    quoted = "".join(
        f'  {key}: "{"".join(f"{chr(92)}U{ord(c):08x}" for c in text)}"\n' for key, text in given_options.items()
    )
    spec = combine(write(folder / "job.yaml", f"nodes: 1\nhyperparameters:\n{quoted}"), {})
    write(folder / MANIFEST, Manifest(options=spec.hyperparameters).to_json())
    hyperparameters = {key: json.dumps(value) for key, value in mirror(spec.hyperparameters).items()}

    parser = argparse.ArgumentParser()
    for key in given_options:
        parser.add_argument(f"--{key}")
    arrived = to_words(overridden(read_manifest(folder).options, hyperparameters), {})
    assert vars(parser.parse_args(arrived)) == given_options


@given(options)
def test_what_is_mirrored_is_safe_in_a_shell(given_options):
    for value in mirror(given_options).values():
        assert shlex.quote(str(value)) == str(value)


def test_a_changed_hyperparameter_wins():
    shipped = {"lr": "3e-5", "text": "a b", "flag": "true", "size": "8"}
    tuned = {"lr": "1.5E-4", "flag": "true", "size": '"16"', "new": "plain", "_tuning_objective_metric": "loss"}
    assert to_words({**overridden(shipped, tuned), "sagemaker_x": "1"}, {}) == [
        *["--lr", "1.5E-4", "--text", "a b", "--flag", "true", "--size", "16", "--new", "plain"]
    ]


def test_the_toolkits_words_lose_the_scripts_name_and_keep_negative_numbers():
    argv = ["--floor", "-1e-05", "--training_script", "run.py", "-n", "3"]
    assert from_toolkit(argv) == ("run.py", ["--floor=-1e-05", "-n", "3"])
