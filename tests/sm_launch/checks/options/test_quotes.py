import json
import shlex

import pytest

CONFIG = '{"stage": 3, "name": "a b"}'


@pytest.mark.parametrize(
    ("value", "meant"),
    [
        ('"full_shard auto_wrap"', "full_shard auto_wrap"),
        ("'full_shard auto_wrap'", "full_shard auto_wrap"),
        ('"adamw"', "adamw"),
        (f"'{CONFIG}'", CONFIG),
        (f'"{CONFIG}"', CONFIG),
        (json.dumps(CONFIG), CONFIG),
        (shlex.quote("it's here"), "it's here"),
        ("full_shard auto_wrap", None),
        (CONFIG, None),
        ('"yes" or "no"', None),
        ("'tis the dogs'x'", None),
        ('"', None),
    ],
)
def test_a_value_wrapped_for_a_shell_is_pointed_out(check, value, meant):
    found = [each for each in check("import sys\nsys.argv", hyperparameters={"x": value}) if each.check == "quotes"]
    if meant is None:
        assert not found
        return
    typed = found[0].fix.removeprefix("Write ").partition(", or in Python")[0]
    assert (found[0].severity, shlex.split(typed)) == ("warning", ["--hp", f"x={meant}"])


def test_so_is_one_in_a_list_or_for_the_built_in_trainer_but_no_secret_is_shown(check):
    assert "quotes" in [each.check for each in check("", hyperparameters={"x": ["a", '"b c"']})]
    assert "quotes" in [each.check for each in check(hyperparameters={"text_column": '"my text"'})]
    assert "hunter22" not in str(check("", hyperparameters={"password": '"hunter22 hunter22"'}))
