"""The channels that a script reads, held against those that the job has."""

import ast
import difflib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from sm_launch.analysis.control_flow import perhaps_run, surely_run
from sm_launch.analysis.parsers import dest_of
from sm_launch.analysis.program import Program, argument, last_name, text_of
from sm_launch.entry_points.manifest import DATA_ROOT
from sm_launch.entry_points.shared.arguments import pieces_of
from sm_launch.entry_points.shared.folders import OPT_ML_PATTERN
from sm_launch.errors import Finding
from sm_launch.planning.draft import Draft

_PREFIX = "SM_CHANNEL_"
_FOLDER = re.compile(r"/opt/ml/input/data/([\w.-]+)(/[^*?{%]*)?")
_IN_VALUE = re.compile(rf"{OPT_ML_PATTERN}/input/data/([\w.-]+)(?![\w.*?{{$%[-])")
_MENTION = re.compile(r"SM_CHANNEL_[\w.-]+|/opt/ml/input/data/[\w.-]+")
# These fail on a path that is not there.
_READERS = "open listdir scandir load loadtxt load_from_disk ImageFolder read_csv read_parquet".split()
# An option or a variable with such a name is a place to write to.
_FILLED = re.compile(r"cache|(^|[_-])(out|save|te?mp|scratch|work|download|extract|log(s|ging|_)|home)", re.IGNORECASE)
_HELD_OUT = {"val", "valid", "validation", "dev", "eval", "evaluation"}
_Need = Literal["fails", "tolerates"]


def findings(job: Draft) -> Iterator[Finding]:
    program = job.program
    if job.is_complete:
        yield from _in_values(job)
    if not (program and job.is_complete):
        return
    nodes = list(program.nodes())
    mentioned = {name for text in program.texts for name in _MENTION.findall(text)}
    # The toolkit only puts a name in upper case: my-data gives SM_CHANNEL_MY-DATA.
    spellings = {name: {f"{_PREFIX}{name.upper()}", f"/opt/ml/input/data/{name}"} for name in job.plan.channels}
    missing = mentioned - set(job.plan.environment).union(*spellings.values())
    if not missing:
        return
    written = {name for node in nodes for name in _written(node)}
    unread = [name for name, forms in spellings.items() if not forms & mentioned]
    meant = {what: _near_miss(_channel_of(what), unread) for what in missing - written}
    overridden = {each for call in _given_options(job, program) for each in ast.walk(call)}
    uses = {
        node: (what, need)
        for node in nodes
        for what, need in _uses(node)
        if what in meant and (need == "fails" or ((meant[what] or DATA_ROOT in what) and node not in overridden))
    }
    if not uses:
        return
    sure = list(surely_run(program))
    certain = {node for _, node in sure} if program.is_whole and None not in written else set()
    # A folder that is also named elsewhere may be filled by the script itself.
    read = {node.args[0] for node in uses if isinstance(node, ast.Call)}
    elsewhere = {name for node in nodes if node not in read for name in _MENTION.findall(text_of(node) or "")}
    has = f"the job's channels are: {', '.join(spellings)}" if spellings else "the job has no channels"
    found: dict[str, Finding] = {}
    for path, node in (place for place in [*sure, *perhaps_run(program)] if place[1] in uses):
        what, need = uses[node]
        wanted = _channel_of(what)
        is_error = need == "fails" and node in certain and (what.startswith(_PREFIX) or what not in elsewhere)
        if wanted not in found or (is_error and found[wanted].severity != "error"):
            message = f"{program.place(path, getattr(node, 'lineno', 1))} reads {what}, but {has}."
            fix = f"Did you mean {meant[what]}? Name that channel {wanted}: " if meant[what] else "Add "
            fix += f"--data {wanted}=PATH."
            found[wanted] = Finding("error" if is_error else "warning", message, fix, "channels")
    yield from found.values()


def _in_values(job: Draft) -> Iterator[Finding]:
    """A folder that is no channel's is a mistake, unless the job is to fill it or may never look there."""
    plan, channels, script = job.plan, [*job.plan.channels, *job.urls], job.contents.get(job.plan.script)
    values = [(key + job.where(f"hyperparameters.{key}"), key, str(value), True) for key, value in plan.options.items()]
    loose = [word for piece in pieces_of(plan.as_typed) if not piece.key for word in piece.words]
    values += [("the command line", word.partition("/")[0], word, False) for word in loose]
    values += [(key + job.where(f"environment.{key}"), key, value, False) for key, value in plan.environment.items()]
    if isinstance(script, Path) and script.suffix == ".sh":
        lines = enumerate(script.read_text(errors="replace").split("\n"), 1)
        values += [(f"{plan.script}, line {number}", "", line.partition("#")[0], False) for number, line in lines]
    # Pipe mode numbers a channel's pipes, and a manifest lies beside its channel.
    known = {name + end for name in channels for end in ("", "_0", "-manifest")}
    has = f"the job's channels are: {', '.join(channels)}" if channels else "the job has no channels"
    for place, key, value, is_option in values:
        for name in sorted(set(_IN_VALUE.findall(value)) - known):
            near, is_filled = _near_miss(name.lower(), channels), _FILLED.search(key)
            if near or not is_filled:
                fix = (f"Did you mean {DATA_ROOT}/{near}? Otherwise add" if near else "Add") + f" --data {name}=PATH."
                is_error = key and not is_filled and (near or is_option)
                message = f"{place} names {DATA_ROOT}/{name}, but {has}."
                yield Finding("error" if is_error else "warning", message, fix, "channels")


def _channel_of(what: str) -> str:
    return what.removeprefix(_PREFIX).lower() if what.startswith(_PREFIX) else what.rpartition("/")[2]


def _uses(node: ast.AST) -> Iterator[tuple[str, _Need]]:
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load) and last_name(node.value) == "environ":
        yield text_of(node.slice) or "", "fails"
    elif isinstance(node, ast.Call) and node.args and (text := text_of(node.args[0])):
        is_get = last_name(node) == "getenv" or _method_of_environ(node) == "get"
        if is_get and len(node.args) == 1 and not node.keywords:
            yield text, "tolerates"
        elif last_name(node) in _READERS and _FOLDER.fullmatch(text):
            mode = argument(node, "mode", 1) if last_name(node) == "open" else None
            if mode is None or (text_of(mode) or "").startswith("r"):
                yield _MENTION.findall(text)[0], "fails"
    elif (text := text_of(node)) and _FOLDER.match(text):
        yield _MENTION.findall(text)[0], "tolerates"


def _method_of_environ(call: ast.Call) -> str | None:
    is_environ = isinstance(call.func, ast.Attribute) and last_name(call.func.value) == "environ"
    return last_name(call) if is_environ else None


def _written(node: ast.AST) -> Iterator[str | None]:
    """The variables and folders that a node makes itself. None stands for any."""
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) and last_name(node.value) == "environ":
        yield text_of(node.slice)
    elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr == "environ":
        yield None
    elif isinstance(node, ast.Call):
        first = text_of(node.args[0]) if node.args else None
        if _method_of_environ(node) in ("setdefault", "update") or last_name(node) == "load_dotenv":
            yield first if last_name(node) == "setdefault" else None
        elif last_name(node) in ("makedirs", "mkdir"):
            yield from _MENTION.findall(first or "")


def _given_options(job: Draft, program: Program) -> list[ast.Call]:
    """The declarations of the options that the job gives, whose defaults are therefore not used."""
    given = {dest_of(key) for key, value in job.plan.options.items() if value is not None}
    calls = program.calls("add_argument", "option")
    return [call for call in calls if any(dest_of(text_of(flag) or "") in given for flag in call.args)]


def _near_miss(wanted: str, channels: list[str]) -> str | None:
    for name in channels:
        shorter, longer = sorted((wanted, name.lower()), key=len)
        if longer.startswith(shorter) or {shorter, longer} <= _HELD_OUT:
            return name
    return next(iter(difflib.get_close_matches(wanted, channels, n=1, cutoff=0.75)), None)
