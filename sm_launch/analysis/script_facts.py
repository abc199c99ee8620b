"""What a script's source shows without being run: its switches, its imports, and whether it compiles or serves."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sm_launch.analysis.parsers_argparse import SWITCH_ACTIONS
from sm_launch.analysis.program import Program, argument, last_name, parse, read_bytes, text_of
from sm_launch.analysis.trace import trace
from sm_launch.analysis.training_arguments import CLASS_NAME
from sm_launch.entry_points.shared.arguments import Declared, options_of

_HANDLERS = ("model_fn", "input_fn", "predict_fn", "output_fn", "transform_fn")
_OF_HYDRA = ["config-name", "config-path", "config-dir", "cn", "cp", "cd"]
_COMPILE_OPTIONS = ("compile", "torch_compile", "torch-compile")


@dataclass(frozen=True)
class ScriptFacts:
    declared: dict[str, Declared] = field(default_factory=dict)
    # The options that take exactly one value.
    single: frozenset[str] = frozenset()
    # What it imports from outside its source folder and the standard library.
    libraries: frozenset[str] = frozenset()
    # The script's own option for torch.compile, and the value that turns it on: None if it has choices of its own.
    compile_option: tuple[str, str | None] | None = None
    # Whether it takes TrainingArguments' names on its command line.
    parses_training_arguments: bool = False
    # Whether it uses Accelerate, directly or through a Trainer.
    uses_accelerate: bool = False
    calls_compile: bool = False
    # The norm at which a loop of its own clips gradients: 0 if it does not, and None if the source does not say.
    clips_at: float | None = None

    def declared_for(self, command_line: Sequence[str]) -> dict[str, Declared]:
        keys = (key for key in options_of(command_line) if key in self.single)
        usual = {key: self.declared.get(key) or Declared(f"--{key}") for key in keys}
        return self.declared | {key: each._replace(takes_one=True) for key, each in usual.items()}


def read_script(program: Program) -> ScriptFacts:
    """An option's declaration in the parser that runs counts, or else its nearest one."""
    options: dict[str, Declared] = {}
    compile_option = None
    for call in program.calls("add_argument", "add_option", "option"):
        for key, declared in _declarations(call):
            options.setdefault(key, declared)
            if key in _COMPILE_OPTIONS and not compile_option:
                compile_option = key, _value_for_on(call)
    traced = _traced(program)
    options.update((key, declared._replace(takes_one=False)) for key, declared in traced.items())
    single = [key for key, declared in traced.items() if declared.takes_one]
    imported, used = program.imported, program.names
    compilers = [node.value for node in program.nodes() if isinstance(node, ast.Attribute) and node.attr == "compile"]
    unusual = {key: declared for key, declared in options.items() if declared != Declared(f"--{key}")}
    has_trainer = bool(imported & {"transformers", "trl"}) and any(map(CLASS_NAME.fullmatch, used))
    return ScriptFacts(
        declared=unusual,
        single=frozenset(single + (_OF_HYDRA if "hydra" in imported else [])),
        libraries=program.libraries,
        compile_option=compile_option,
        parses_training_arguments=has_trainer and bool(used & {"HfArgumentParser", "TrlParser"}),
        uses_accelerate=has_trainer or ("accelerate" in imported and "Accelerator" in used),
        calls_compile="torch" in imported and any(getattr(each, "id", None) != "re" for each in compilers),
        clips_at=None if has_trainer else _clips_at(program),
    )


def _clips_at(program: Program) -> float | None:
    given = (argument(call, "max_norm", 1) for call in program.calls("clip_grad_norm_"))
    norms = {each.value if isinstance(each, ast.Constant) else None for each in given}
    norm = norms.pop() if norms else 0
    return float(norm) if isinstance(norm, int | float) and not norms else None


def has_handlers(path: Path, is_script: bool) -> bool:
    """Whether a module's top level binds a handler's name. In a training script only ``model_fn`` is a sure sign."""
    names = set()
    for node in (parse(read_bytes(path)) or ast.Module([], [])).body:
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.ImportFrom):
            names.update(alias.asname or alias.name for alias in node.names)
        elif isinstance(node, ast.Assign):
            names.update(getattr(target, "id", "") for target in node.targets)
    return bool(names & ({"model_fn"} if is_script else {*_HANDLERS, "*"}))


def _traced(program: Program) -> dict[str, Declared]:
    found: dict[str, Declared] = {}
    for reading in trace(program):
        for option in reading.parser.options:
            for flag in option.spellings if option.is_read and not option.is_positional else ():
                off_flag = option.off_flag if flag != option.off_flag else None
                found.setdefault(flag.lstrip("-"), Declared(flag, option.nargs == 0, off_flag, option.nargs is None))
    return found


def _keywords(call: ast.Call) -> dict[str | None, str]:
    """Each keyword's constant or last name, such as store_true, True or BooleanOptionalAction."""
    values = {keyword.arg: keyword.value for keyword in call.keywords}
    return {key: repr(v.value).strip("'") if isinstance(v, ast.Constant) else last_name(v) for key, v in values.items()}


def _value_for_on(call: ast.Call) -> str | None:
    given = _keywords(call)
    if given.get("type") == "int":
        return "1"
    return None if "choices" in given or "Choice" in given.get("type", "") else "true"


def _declarations(call: ast.Call) -> Iterator[tuple[str, Declared]]:
    """The options that an argparse ``add_argument`` or a click ``option`` declares."""
    given = _keywords(call)
    negatable = given.get("action") == "BooleanOptionalAction"
    switch = negatable or given.get("action") in SWITCH_ACTIONS or "True" in (given.get("is_flag"), given.get("count"))
    switch |= "flag_value" in given and "is_flag" not in given
    for text in filter(None, map(text_of, call.args)):
        flag, _, off_flag = (part.strip() for part in text.partition("/"))
        if flag.startswith("-"):
            key = flag.lstrip("-")
            yield key, Declared(flag, switch or bool(off_flag), f"--no-{key}" if negatable else off_flag or None)
