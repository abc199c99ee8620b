"""The names that a script may read by other means than a parser that can be traced: Fire, Hydra, ``SM_HPS``."""

from __future__ import annotations

import ast
import contextlib
import functools
import re
from pathlib import Path

from sm_launch.analysis.ast_nodes import last_name
from sm_launch.analysis.program import Program
from sm_launch.planning.draft import Draft

_ALL_HYPERPARAMETERS = ("SM_HPS", "SM_TRAINING_ENV", "hyperparameters.json")
_MOST_CONFIGS = 200
_MOST_CONFIG_CHARACTERS = 100_000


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
