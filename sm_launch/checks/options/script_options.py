"""A job's options, held against those that its script declares."""

import ast
import contextlib
import difflib
import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from sm_launch.analysis.parsers import Option, Parse, Parser, dest_of
from sm_launch.analysis.program import Program, last_name
from sm_launch.analysis.trace import trace
from sm_launch.analysis.training_arguments import releases_with
from sm_launch.checks.options.option_values import fault_of, may_be_default, stray_flag
from sm_launch.checks.options.transformers_release import of_check_min_version, release_of
from sm_launch.entry_points.hf.options.renames import RENAMED
from sm_launch.entry_points.shared.arguments import RANK_FLAGS, is_for_script, spelled
from sm_launch.errors import CheckName, Finding
from sm_launch.planning.draft import Draft

_OTHER_NAMES = {a: b for old, new, _ in RENAMED for a, b in ((old, new), (new, old))} | {"warmup_ratio": "warmup_steps"}
_HYDRA_FLAGS = re.compile(r"--(config-(name|path|dir)|cfg|resolve|package|run|multirun|info|experimental-rerun)")
_MOST_SUGGESTIONS = 50
# Those of TRL's options that most jobs give, and how alike two names are if one is a slip of the other.
_OF_TRL = "model_name_or_path dataset_name use_peft lora_r lora_alpha lora_dropout lora_target_modules".split()
_SLIP = 0.9
_ALL_HYPERPARAMETERS = ("SM_HPS", "SM_TRAINING_ENV", "hyperparameters.json")
_MOST_CONFIGS = 200
_MOST_CONFIG_CHARACTERS = 100_000


def findings(job: Draft, program: Program) -> Iterator[Finding]:
    # The check of the syntax reports a script that could not be read.
    if program.is_whole or program.trees[program.script].body:
        check = _OptionCheck(job, program)
        yield from of_check_min_version(program, check.release)
        yield from check.findings()


def _finding(is_sure: bool, message: str, fix: str, check: CheckName = "options") -> Finding:
    return Finding("error" if is_sure else "warning", message, fix, check)


class _OptionCheck:
    def __init__(self, job: Draft, program: Program) -> None:
        plan = job.plan
        self.job, self.script, self.release = job, plan.script, release_of(job)
        self.mentions, self.imported = Mentions(job, program), program.imported
        options = {**plan.options, **dict.fromkeys(filter(is_for_script, sorted(job.deferred)), "true")}
        self.given = dict(spelled(options, plan.declared, plan.as_typed))
        # The words that belong to no option, such as a subcommand's name.
        self.has_loose_words = bool(self.given.pop("", None))
        for key, words in self.given.items():
            # argparse reads -d-1 as it does -d=-1, which is the form that the checks below expect.
            if key in plan.declared and len(flag := plan.declared[key].flag) == 2 and words[0].startswith(f"{flag}-"):
                words[0] = f"{flag}={words[0][2:]}"
        self.flags = {key: words[0].partition("=")[0] for key, words in self.given.items()}
        is_settled = job.is_complete and not job.deferred
        self.parses = trace(program, plan.arguments if is_settled else None, self.release, plan.launcher == "smtc")
        self.suggestions_left = _MOST_SUGGESTIONS
        # TRL's and PEFT's options differ with each release, so only a slip in a known name counts as a mistake.
        may_have_more = not self.parses or any(parse.parser.is_open for parse in self.parses)
        has_dataclasses = bool(program.names & {"HfArgumentParser", "TrlParser"})
        self.has_unread_fields = may_have_more and has_dataclasses and bool(self.imported & {"trl", "peft"})

    def findings(self) -> Iterator[Finding]:
        if not self.parses and self.mentions.leaves_words_to_hydra:
            yield from self._of_hydra()
            return
        for key in self.given:
            if finding := self._of_option(key):
                yield finding
        # A list's item that looks like a flag may stand for any option, so none is missing for certain.
        if not any(map(stray_flag, self.given.values())):
            for parse in self.parses:
                if parse.is_sure:
                    yield from self._of_missing_and_clashing(parse)

    def _where(self, key: str) -> str:
        return self.job.where(f"hyperparameters.{key}")

    def _of_hydra(self) -> Iterator[Finding]:
        if keys := [key for key, flag in self.flags.items() if not _HYDRA_FLAGS.fullmatch(flag)]:
            flags = ", ".join(f"--{key}{self._where(key)}" for key in keys[:8])
            fix = f"Give them as its command line: -- {keys[0]}=VALUE."
            yield _finding(False, f"{self.script} uses Hydra, which takes KEY=VALUE and refuses {flags}.", fix)

    def _of_option(self, key: str) -> Finding | None:
        flag = self.flags[key]
        reached = [parse for parse in self.parses if not any(each.matches(flag) for each in parse.earlier)]
        verdicts = [self._of_match(key, parse) for parse in reached if parse.parser.matches(flag)]
        if errors := [verdict for verdict in verdicts if verdict and verdict.severity == "error"]:
            return errors[0]
        if any(self._refuses(parse, key) for parse in reached):
            return self._unknown(key, is_sure=True)
        if verdicts:
            return verdicts[0] if all(verdicts) else None
        return None if self._is_found(key) else self._unknown(key, is_sure=False)

    def _of_match(self, key: str, parse: Parse) -> Finding | None:
        parser, flag, words = parse.parser, self.flags[key], self.given[key]
        options = parser.matches(flag)
        is_exact = flag in options[0].spellings
        if self.has_unread_fields and not is_exact:
            return None
        is_sure = parse.is_sure and all(each.is_sure for each in options) and (is_exact or not parser.is_open)
        if not is_exact and len({each.flags for each in options}) > 1:
            names = ", ".join(sorted(each.flags[0] for each in options)[:8])
            message = f"{flag}{self._where(key)} is short for several options of {self.script}: {names}."
            return _finding(is_sure and all(each.is_read for each in options), message, "Write the whole name.")
        is_unknown_yet = key in self.job.deferred or (parser.reads_files and any(word[:1] == "@" for word in words))
        faults = [fault_of(each, words) for each in options if not is_unknown_yet]
        if not (faults and all(faults) and (fault := faults[0])):
            return None
        is_sure &= fault.is_certain
        if fault.is_left_over:
            is_sure &= parse.is_strict and not parser.is_open and not parser.has_positionals
        message = f"{flag}{self._where(key)} {fault.what} ({options[0].place})."
        return _finding(is_sure, message, fault.fix, fault.check)

    def _refuses(self, parse: Parse, key: str) -> bool:
        parser, flag = parse.parser, self.flags[key]
        if not (parse.is_sure and parse.is_strict) or not flag.startswith("--") or " " in self.given[key][0]:
            return False
        return not any(each.is_open or not each.is_sure or each.matches(flag) for each in _with_subparsers(parser))

    def _is_found(self, key: str) -> bool:
        """Whether something that could not be traced may well take the option."""
        is_traced = bool(self.parses) and all(each.is_sure and not each.parser.is_open for each in self.parses)
        # After one dash, a letter may have its value or more letters joined to it.
        is_joined = any(each.parser.matches(self.flags[key][:2]) for each in self.parses if self.flags[key][1] != "-")
        in_subcommand = any(each.matches(self.flags[key]) for at in self.parses for each in _with_subparsers(at.parser))
        if is_joined or (in_subcommand and self.has_loose_words) or self.mentions.has(key, loosely=False):
            return True
        if is_traced:
            return not self.parses[-1].is_strict and self.flags[key] in self.mentions.flags
        name = key.replace("-", "_")
        if self.has_unread_fields and not releases_with(name):
            return name in _OF_TRL or not self._nearest(name, self._declared(), _SLIP)
        if any(parse.parser.has_training_arguments for parse in self.parses):
            if releases_with(name):
                return False
        elif self.imported & {"transformers", "trl"} and name in self.release.fields:
            return True
        # A near miss of a declared option is a mistake, even if some function has a parameter of that name.
        declared = {dest_of(flag) for flag in self._declared()}
        return name not in declared and self.mentions.has(key, loosely=True)

    def _declared(self) -> list[str]:
        parsers = [parse.parser for parse in self.parses]
        flags = [flag for each in parsers for option in each.options for flag in option.spellings if flag[0] == "-"]
        return flags + [f"--{name}" for name in _OF_TRL if self.has_unread_fields]

    def _unknown(self, key: str, is_sure: bool) -> Finding:
        flag, name, where = self.flags[key], key.replace("-", "_"), self._where(key)
        parsers, declared = [parse.parser for parse in self.parses], self._declared()
        others = releases_with(name) if any(parser.has_training_arguments for parser in parsers) else []
        if others and self.release.version not in others:
            successor = f"--{_OTHER_NAMES.get(name)}"
            message = f"TrainingArguments has no {flag}{where} in Transformers {self.release.version}"
            message += ", which this job gets." if self.release.is_sure else ", which this job may get."
            fix = f"Leave it out, or use a release that has it, such as {others[-1]}."
            fix = f"There it is {successor}." if successor in declared else fix
            return _finding(is_sure and self.job.plan.has_full_size, message, fix)
        if any(inner.matches(flag) for parser in parsers for inner in _with_subparsers(parser)[1:]):
            message = f"{flag}{where} belongs to a subcommand of {self.script}, and none is named."
            return _finding(False, message, f"Give its command line: -- SUBCOMMAND {flag} ...")
        if is_sure:
            message, fix = f"{self.script} has no option {flag}{where}.", "Leave it out, or declare it in the script."
        elif self.parses and all(each.is_sure and not (each.is_strict or each.parser.is_open) for each in self.parses):
            message, fix = f"{self.script} has no option {flag}{where}, and may ignore it.", "Check its spelling."
        else:
            message, fix = f"no option {flag}{where} was found in {self.script} or its imports.", "Check its spelling."
        nearest = self._nearest(flag, declared or (f"--{each}" for each in self.mentions.names))
        return _finding(is_sure, message, f"Did you mean {nearest}?" if nearest else fix)

    def _nearest(self, flag: str, flags: Iterable[str], likeness: float = 0.6) -> str | None:
        self.suggestions_left -= 1
        if self.suggestions_left < 0:
            return None
        spellings = {dest_of(each): each for each in reversed([*flags])}
        close = difflib.get_close_matches(dest_of(flag)[:100], spellings, 1, likeness)
        return spellings[close[0]] if close else None

    def _of_missing_and_clashing(self, parse: Parse) -> Iterator[Finding]:
        parser = parse.parser
        matches = {key: parser.matches(flag) for key, flag in self.flags.items()}
        keys = {option: key for key, options in matches.items() for option in options}
        may_lack = self.job.is_complete and not parser.reads_files
        for group in parser.exclusive:
            present = [each for each in group.options if each in keys]
            clashing = [
                self.flags[key]
                for each in present
                if each.is_sure and not may_be_default(each) and matches[key := keys[each]] == [each]
                if not (key in self.job.deferred or parse.earlier or parser.is_open)
            ]
            if len(clashing) > 1:
                yield _finding(True, f"{self.script} takes only one of {', '.join(clashing)}.", "Leave the others out.")
            flags = [each.flags[0] for each in group.options]
            is_read = all(each.is_read and not each.is_positional for each in group.options)
            if may_lack and group.required and flags and is_read and not present:
                yield _finding(True, f"{self.script} needs one of {', '.join(flags)}.", "Add it with --hp.")
        for option in parser.options if may_lack else ():
            if option.required and option.is_sure and option.is_read and option not in keys:
                yield from self._missing(option, matches)

    def _missing(self, option: Option, matches: dict[str, list[Option]]) -> Iterator[Finding]:
        name = max(option.flags, key=lambda flag: (flag.startswith("--"), "_" in flag))
        if option.is_positional:
            # A word that no option takes goes to a positional argument.
            if not self.has_loose_words and all(
                each and each[0].is_read and not fault_of(each[0], self.given[key]) for key, each in matches.items()
            ):
                message = f"{self.script} needs the positional argument {name} ({option.place})."
                yield _finding(True, message, f"Give it as its command line: -- {name.upper()}.")
        elif not RANK_FLAGS & set(option.flags):
            is_folder = name == "--output_dir"
            value = "true" if option.nargs == 0 else "/opt/ml/model" if is_folder else "VALUE"
            message = f"{self.script} needs the option {name} ({option.place})."
            yield _finding(True, message, f"Add --hp {name.lstrip('-')}={value}.")


def _with_subparsers(parser: Parser) -> list[Parser]:
    found = [parser]
    for each in found:
        found += [inner for inner in each.subparsers if inner not in found]
    return found


class Mentions:
    def __init__(self, job: Draft, program: Program) -> None:
        self._job, self._program = job, program
        self._texts = {text for text in program.texts if len(text) < 200}
        self.flags = {text for text in self._texts if re.fullmatch(r"--[\w-]+", text)}

    def has(self, key: str, loosely: bool) -> bool:
        """Without ``loosely``, only reading the job's hyperparameters from the environment counts."""
        name = key.replace("-", "_")
        if f"SM_HP_{key.upper()}" in self._texts or f"SM_HP_{name.upper()}" in self._texts:
            return True
        if not loosely:
            reads_all = any(text.endswith(_ALL_HYPERPARAMETERS) for text in self._texts)
            return key in self._texts and (reads_all or "sagemaker_training" in self._program.imported)
        last = name.lstrip("+~").rpartition(".")[2]
        return any(each in self.names for each in (name, last, re.sub(r"^no_?", "", name)))

    @property
    def leaves_words_to_hydra(self) -> bool:
        """Not if it touches ``sys.argv``, where it may turn its options into Hydra's overrides first."""
        if "hydra" not in self._program.imported or not self._program.is_whole:
            return False
        owners = (getattr(node, "value", None) for node in self._program.nodes() if last_name(node) == "main")
        return "hydra" in map(last_name, owners) and "argv" not in self._program.names

    @functools.cached_property
    def names(self) -> set[str]:
        found = {part.strip("-= ") for text in self._texts for part in text.split("/")}
        found.update(text.removeprefix("SM_HP_").lower() for text in self._texts if text.startswith("SM_HP_"))
        for node in self._program.nodes():
            if isinstance(node, ast.arg):
                found.add(node.arg)
            elif isinstance(node, ast.Module | ast.ClassDef):
                for each in node.body:
                    targets = [each.target] if isinstance(each, ast.AnnAssign) else getattr(each, "targets", ())
                    found.update(target.id for target in targets if isinstance(target, ast.Name))
        configs = [path for name, path in self._job.contents.items() if name.endswith((".yaml", ".yml"))]
        for path in configs[:_MOST_CONFIGS] if self._program.imported & {"hydra", "omegaconf"} else ():
            with contextlib.suppress(OSError), Path(str(path)).open(errors="replace") as file:
                found.update(re.findall(r"(?m)^[ -]*(\w+):", file.read(_MOST_CONFIG_CHARACTERS)))
        return {name.replace("-", "_") for name in found if re.fullmatch(r"[\w.-]+", name)}
