"""The check's verdicts, held against real argparse, HfArgumentParser, click and typer on the same script and words."""

import dataclasses
import random
import runpy
import sys

import pytest

from sm_launch.checks import options
from sm_launch.planning.draft import draft
from sm_launch.spec import make_spec
from tests.real_training_arguments import types_kept
from tests.support import write

NEW = "import argparse, os, sys\np = argparse.ArgumentParser()\n"
DECLARE = "p.add_argument('--epochs', type=int)\n"
PARSE = "p.parse_args()\n"
CHOOSE = "p.add_argument('--epochs', choices=list(R))\n" + PARSE
OPTS = """
import argparse
def add(p):
    p.add_argument_group('g').add_argument('--epochs', type=int)
    return p
def build(*, name='x'):
    return add(argparse.ArgumentParser(name))
shared = build()
if __name__ == '__main__':
    other = argparse.ArgumentParser()
    other.add_argument('--epochs', action='store_true')
    other.add_argument('--path', required=True)
    other.parse_args()
"""
# Each takes --epochs 3, and for certain refuses --epocs 3 and --epochs x.
CERTAIN = {
    "other module": "from lib.opts import build\nbuild().parse_args()",
    "module's parser": "import lib.opts\nlib.opts.shared.parse_args()",
    "star": "from lib.opts import *\nbuild().parse_args()",
    "handed on": NEW + "from lib import opts as o\no.add(p)\n" + PARSE,
    "parents": "import argparse\nfrom lib import opts\n"
    "argparse.ArgumentParser(parents=[opts.shared], add_help=False).parse_args()",
    "loop": NEW + "for n, t in {'epochs': int, 'lr': float}.items():\n  p.add_argument(f'--{n}', type=t)\n" + PARSE,
    "keywords": NEW
    + "A = [('--' + 'epochs', dict(type=int, dest='n'))]\nfor f, k in A: p.add_argument('-e', f, **k)\n"
    + PARSE,
    "alias": NEW + "arg = p.add_argument\narg('--n', '--epochs', type=int)\n" + PARSE,
    "two parsers": NEW + DECLARE + "def unused():\n  q = argparse.ArgumentParser()\n"
    "  q.add_argument('--epocs', required=True)\n  q.parse_args()\n" + PARSE,
    "other spelling": NEW + "def unused(q): q.add_argument('-epochs')\n" + "def f():\n  " + DECLARE + "f()\n" + PARSE,
    "main": NEW + DECLARE + "def main(argv=None):\n  p.parse_args(argv)\nif __name__ == '__main__':\n"
    "  try:\n    sys.exit(main(sys.argv[1:]))\n  except KeyboardInterrupt:\n    pass",
    "class": "import argparse\nclass Base:\n  def __init__(self):\n    self.p = argparse.ArgumentParser()\n"
    "  def parse(self):\n    self.add()\n    return self.p.parse_args()\n"
    "class Train(Base):\n  def add(self):\n    self.p.add_argument('--epochs', type=int)\nTrain().parse()",
    "subclass": "import argparse\nclass P(argparse.ArgumentParser):\n  def __init__(self):\n    super().__init__()\n"
    "    self.add_argument('--epochs', type=int)\nP().parse_args()",
    "two stages": NEW + DECLARE + "first = argparse.ArgumentParser()\nfirst.add_argument('--config')\n"
    "a, rest = first.parse_known_args()\nif a.config:\n  p.set_defaults(**{})\np.parse_args(rest)",
    "conditional": NEW + DECLARE + "if os.environ.get('NO_SUCH'):\n  p.add_argument('--x', required=True)\n" + PARSE,
    "click": "import click\n@click.command()\n@click.option('--epochs', default=1)\ndef main(epochs): pass\nmain()",
    "typer": "import typer\ndef main(epochs: int = 1): pass\ntyper.run(main)",
    "typer app": "import typer, typing\napp = typer.Typer()\n@app.command()\n"
    "def main(epochs: typing.Annotated[int, typer.Option(help='')]): pass\napp()",
}
# Each takes --epochs 3 too, though a careless reading would say that it does not.
TRICKY = [
    NEW + "for n in os.environ.get('NO_SUCH', 'epochs').split(): p.add_argument('--' + n)\n" + PARSE,
    NEW + "names = []\nnames.append('--epochs')\nfor n in names: p.add_argument(n)\n" + PARSE,
    NEW + "d = {}\nd['epochs'] = 1\n[p.add_argument('--%s' % k) for k in d]\n" + PARSE,
    NEW + "list(map(lambda n: p.add_argument(n), ['--epochs']))\n" + PARSE,
    NEW + "getattr(p, 'add_argument')('--epochs')\n" + PARSE,
    NEW + "exec('p.add_argument(\"--epochs\")')\n" + PARSE,
    NEW + "sys.argv = sys.argv[:1]\n" + PARSE,
    NEW + "del sys.argv[1:]\n" + PARSE,
    NEW + "from sys import argv\nwhile len(argv) > 1: argv.pop()\n" + PARSE,
    NEW + DECLARE + "p.add_argument('--x', required=True)\nsys.argv += ['--x', '1']\n" + PARSE,
    NEW + "p.parse_args([])",
    NEW + "try:\n  p.parse_args()\nexcept SystemExit:\n  pass",
    NEW + "if not os.environ.get('NO_SUCH'): sys.exit(0)\n" + PARSE,
    NEW + "def main():\n  if not os.environ.get('NO_SUCH'):\n    return\n  p.parse_args()\nmain()",
    NEW + "def main():\n  for n in os.environ:\n    if n:\n      return\n  p.parse_args()\nmain()",
    NEW
    + DECLARE
    + "for n in 'a', 'b':\n  if os.environ:\n    continue\n  p.add_argument('--' + n, required=True)\n"
    + PARSE,
    NEW
    + DECLARE
    + "for n in 'a', 'b':\n  if os.environ:\n    break\n  p.add_argument('--' + n, required=True)\n"
    + PARSE,
    NEW + DECLARE + "a = p.add_argument('--x', required=True)\na.required = False\n" + PARSE,
    NEW + DECLARE + "p.add_argument('--x', required=True)\nfor a in p._actions: a.required = False\n" + PARSE,
    NEW + DECLARE + "p.add_argument('--x', required='NO_SUCH' in os.environ)\n" + PARSE,
    NEW + DECLARE + "def gen():\n  p.add_argument('--x', required=True)\n  yield 1\ngen()\n" + PARSE,
    NEW + "if os.environ:\n  p.add_argument('--epochs')\nelse:\n  p.add_argument('--epochs', choices=['a'])\n" + PARSE,
    NEW + "kinds = ['1']\np.add_argument('--epochs', choices=kinds)\nkinds.append('3')\n" + PARSE,
    NEW
    + "R = {'a': 1}\ndef register(n):\n  def inner(c): R[n] = c\n  return inner\n@register('3')\nclass A: pass\n"
    + CHOOSE,
    NEW + "R = ['a']\nclass B:\n  def __init_subclass__(c): R.append('3')\nclass A(B): pass\n" + CHOOSE,
    NEW + "R = ['a']\nclass M(type):\n  def __init__(*a): R.append('3')\nclass A(metaclass=M): pass\n" + CHOOSE,
    NEW + "R = {'a': 1}\np.add_argument('--epochs', choices=R.keys())\nR['3'] = 2\n" + PARSE,
    NEW + "R = ['a']\neval('R.append(str(3))')\n" + CHOOSE,
    NEW + "first = argparse.ArgumentParser()\ngetattr(first, 'add_argument')('--epochs')\n"
    "p.parse_args(first.parse_known_args()[1])",
    NEW + "p.error = print\n" + PARSE,
    NEW + "if os.environ: p = argparse.ArgumentParser(); p.add_argument('--epochs')\n" + PARSE,
    NEW + "p.add_argument('word')\np.parse_known_args()",
    NEW + DECLARE + "p.add_subparsers().add_parser('a').add_argument('--x', required=True)\n" + PARSE,
    NEW + "hooks = []\ndef hook(f):\n  hooks.append(f)\n@hook\ndef add(): p.add_argument('--epochs')\n"
    "for h in hooks: h()\n" + PARSE,
    NEW
    + "class A:\n  def __enter__(self): p.add_argument('--epochs')\n  def __exit__(*a): pass\nwith A(): pass\n"
    + PARSE,
    "import argparse\nclass P(argparse.ArgumentParser):\n  def error(self, m): pass\nP().parse_args()",
    "import argparse\np = argparse.ArgumentParser(conflict_handler='resolve')\n"
    "p.add_argument('--epochs', choices=['a'], required=True)\np.add_argument('--epochs')\n" + PARSE,
    "import click\n@click.command(context_settings={'ignore_unknown_options': True, 'allow_extra_args': True})\n"
    "def main(): pass\nmain()",
    "import click\ndef common(f): return click.option('--epochs')(f)\n"
    "@click.command()\n@common\ndef main(epochs): pass\nmain()",
]
HF = """
import enum, sys
from dataclasses import dataclass, field
from typing import List, Literal, Optional
import transformers
from transformers import HfArgumentParser

class Size(enum.Enum):
    S = "a"
    L = "b"

@dataclass
class Base:
    name: str = field(metadata={"help": "", "aliases": ["--title"]})
    depth: Optional[int] = None

@dataclass
class Model(Base):
    size: Size = Size.S
    mode: Literal["a", "1"] = "a"
    widths: List[int] = field(default_factory=list)
    pick: str = field(default="a", metadata={"choices": ["a", "b"]})
    fast_tokens: bool = True
    maybe: Optional[bool] = None

@dataclass
class Training(transformers.Seq2SeqTrainingArguments):
    alpha: float | None = 0.5
    seed: str = "a"

    def __post_init__(self):
        pass

parser = HfArgumentParser((Model, Training))
if len(sys.argv) == 2 and sys.argv[1].endswith(".json"):
    parser.parse_json_file(sys.argv[1])
else:
    parser.parse_args_into_dataclasses()
"""
HF_KEYS = """title depth size mode widths pick fast_tokens fast-tokens no_fast_tokens maybe alpha seed learning_rate
    learning_rte fp16 predict_with_generate max_steps eval_strategy no_dataloader_pin_memory label_names""".split()
CLICK = """
import click
@click.command()
@click.option("--name", required=True)
@click.option("--depth", "-d", type=int)
@click.option("--alpha", default=0.5)
@click.option("--mode", type=click.Choice(["a", "1"]))
@click.option("--maybe", type=bool)
@click.option("--fast/--slow")
@click.option("--loud", is_flag=True)
def main(**given): pass
main()
"""
TYPER = """
import typer
from typing import Optional
def main(name: str = typer.Option(...), depth: Optional[int] = None, alpha: float = typer.Option(0.5, "--alpha"),
         fast: bool = False, loud: bool = typer.Option(False, "--loud")): pass
typer.run(main)
"""
CLICK_KEYS = "depth dept alpha mode maybe fast slow loud".split()
VALUES = ["1", "0.5", "a", "true", "false", "-1", "-1e-5", "", "a b", ("1", "2"), ("1", "-2"), ("a",), (), None]


@pytest.fixture
def verdicts(tmp_path, monkeypatch, capsys):
    """Takes a script, and gives a function from options to whether it really takes them, and what we find."""
    monkeypatch.syspath_prepend(tmp_path)
    write(tmp_path / "lib" / "opts.py", OPTS)

    def of(script):
        path = write(tmp_path / "train.py", script)
        job = draft(make_spec({"script": path}))

        def judge(given):
            plan = job.plan.model_copy(update={"options": given})
            monkeypatch.setattr(sys, "argv", [str(path), *plan.arguments])
            try:
                runpy.run_path(str(path), run_name="__main__")
                is_taken = True
            except SystemExit as error:
                is_taken = not error.code
            except ValueError as error:
                assert "not used by the HfArgumentParser" in str(error)
                is_taken = False
            finally:
                sys.modules.pop("lib", None), sys.modules.pop("lib.opts", None)
            return is_taken, [each.severity for each in options.findings(dataclasses.replace(job, plan=plan))]

        return judge

    return of


@pytest.mark.parametrize("style", CERTAIN)
def test_a_style_is_read_with_certainty(verdicts, style):
    judge = verdicts(CERTAIN[style])
    assert judge({"epochs": "3"}) == (True, [])
    assert judge({"epochs": "3", "epocs": "3"}) == judge({"epochs": "x"}) == (False, ["error"])


@pytest.mark.parametrize("script", TRICKY, ids=range(len(TRICKY)))
def test_no_error_where_a_script_takes_what_it_seems_not_to(verdicts, script):
    is_taken, found = verdicts(script)({"epochs": "3"})
    assert is_taken and "error" not in found


@pytest.mark.parametrize(
    ("declaration", "wrong", "right"),
    [
        ("p.add_argument('data')", {}, None),
        ("p.add_subparsers(dest='do', required=True).add_parser('a')", {}, None),
        ("p = argparse.ArgumentParser(allow_abbrev=False); p.add_argument('--epochs')", {"ep": "1"}, {"epochs": "1"}),
        ("g = p.add_mutually_exclusive_group(required=True); g.add_argument('--a')", {}, {"a": "1"}),
        (
            "g = p.add_mutually_exclusive_group(); g.add_argument('--a'); g.add_argument('--b')",
            {"a": "1", "b": "1"},
            {},
        ),
        ("p.add_argument('--n', choices=[1, 2])", {"n": "1"}, {}),
        ("p.add_argument('--n', type=int, choices=range(3))", {"n": "3"}, {"n": "02"}),
    ],
)
def test_argparses_other_rules(verdicts, declaration, wrong, right):
    judge = verdicts(f"{NEW}{declaration}\n{PARSE}")
    assert judge(wrong) == (False, ["error"])
    assert right is None or judge(right) == (True, [])


@pytest.mark.parametrize(("script", "keys"), [(HF, HF_KEYS), (CLICK, CLICK_KEYS), (TYPER, CLICK_KEYS)], ids=range(3))
def test_we_refuse_exactly_what_a_library_refuses(verdicts, script, keys):
    from transformers import Seq2SeqTrainingArguments

    judge, chance = verdicts(script), random.Random(0)
    cases = [{}, *({"name": "x", key: value} for key in keys for value in ["1", "true", *chance.sample(VALUES, 2)])]
    with types_kept(Seq2SeqTrainingArguments):
        for given in cases:
            is_taken, found = judge(given)
            assert is_taken == ("error" not in found), given


@pytest.mark.parametrize(
    "script",
    [
        NEW + "p.add_argument('-d', type=float)\np.add_argument('-v', action='count')\n"
        "p.add_argument('--upper', action='store_const', const='upper')\nprint(*vars(p.parse_args()).values())",
        "import click\n@click.command()\n@click.option('-d', type=float)\n@click.option('-v', count=True)\n"
        "@click.option('--upper', 'case', flag_value='upper')\ndef main(d, v, case): print(d, v, case)\nmain()",
    ],
    ids=["argparse", "click"],
)
def test_one_letter_options_and_rarer_switches_arrive(verdicts, capsys, script):
    judge = verdicts(script)
    assert judge({"d": "-1e-5", "v": "true", "upper": "true"}) == (True, [])
    assert capsys.readouterr().out == "-1e-05 1 upper\n"
    assert judge({"d": "-x"}) == (False, ["error"])


def test_a_list_that_holds_something_like_an_option_gets_a_warning(verdicts):
    judge = verdicts(NEW + "p.add_argument('--mean', nargs=2, type=float)\n" + PARSE)
    assert judge({"mean": ("-1e-5", "1")})[1] == ["warning"]
    assert judge({"mean": ("-0.00001", "1")}) == (True, [])


def test_a_value_may_come_from_a_file(verdicts, tmp_path):
    judge = verdicts(NEW.replace("()", "(fromfile_prefix_chars='@')") + DECLARE + PARSE)
    assert judge({"epochs": f"@{write(tmp_path / 'epochs.txt', '3')}"}) == (True, [])


def random_script(chance):
    names = chance.sample(["--lr", "--lr_decay", "--layers", "--batch", "--batch-size", "-b", "-l", "word"], 4)
    lines = [f"import argparse, os\np = argparse.ArgumentParser(allow_abbrev={chance.random() < 0.8})"]
    lines.append("g = p.add_mutually_exclusive_group()\ng.add_argument('--spare')")
    for name in names:
        taking = [
            chance.choice(["", "type=int", "type=float", "type=str", "type=str.upper"]),
            chance.choice(["", "", "", "nargs='?'", "nargs='+'", "nargs='*'", "nargs=2"]),
            chance.choice(["", "", "", "choices=['a', 'A', '1']", "choices=[1, 2]"]),
        ]
        owner = chance.choice("ppg") if name != "word" else "p"
        if name != "word":
            actions = ["'store_true'", "'count'", "'append'"] + ["argparse.BooleanOptionalAction"] * (name[1] == "-")
            taking = taking if chance.random() < 0.7 else [f"action={chance.choice(actions)}"]
            taking += [
                chance.choice(["", "", "", "", "default='1'" * (len(taking) > 1), "required=True" * (owner == "p")])
            ]
        condition = chance.choice(["", "", "", "", "if os.environ: ", "if not os.environ: "])
        lines.append(f"{condition}{owner}.add_argument({', '.join(filter(None, [repr(name), *taking]))})")
    return "\n".join([*lines, chance.choice(["p.parse_args()", "p.parse_args()", "p.parse_known_args()"])]), names


def test_random_parsers_never_get_a_false_alarm(verdicts):
    chance, taken, refused, caught = random.Random(5), 0, 0, 0
    for _ in range(60):
        script, names = random_script(chance)
        judge = verdicts(script)
        keys = [name.lstrip("-") for name in names] * 3 + ["la", "bat", "l", "no-lr", "other", "spare"]
        for _ in range(12):
            given = {key: chance.choice(VALUES) for key in chance.sample(keys, chance.randrange(3))}
            is_taken, found = judge(given)
            assert not (is_taken and "error" in found), (script, given)
            taken, refused, caught = taken + is_taken, refused + (not is_taken), caught + ("error" in found)
    assert taken > 150 and caught > 0.7 * refused > 100
