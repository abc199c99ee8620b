"""Findings about a job, and the exception that refuses one."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from sm_launch.entry_points.shared.wording import printable

# The checks that can be turned off. ``docs/checks.md`` describes each.
CheckName = Literal[
    "instance", "syntax", "options", "bool-option", "channels", "data", "bucket-region", "volume", "name", "limits",
    "metrics", "bf16", "kernels", "compiler", "smddp", "spot", "requirements", "secrets", "role", "quota",
    "distribution", "checkpoints", "model-saved", "bundle-size", "torch-replaced", "gpu-memory", "deprecated",
    "imports", "zero", "slurm-option", "credentials", "quotes", "model", "hub", "trackers", "forecast",
]  # fmt: skip
CHECK_NAMES: tuple[str, ...] = get_args(CheckName)


@dataclass(frozen=True)
class Finding:
    severity: Literal["error", "warning"]
    message: str
    fix: str
    # The check that made it, or None where the job could not be made at all.
    check: CheckName | None = None

    def __str__(self) -> str:
        text = " ".join(printable(f"{self.severity}: {self.message} {self.fix}").splitlines()).rstrip()
        return f"{text} [{self.check}]" if self.check else text


class JobError(ValueError):
    """A job was refused before anything started. ``findings`` holds each cause with its fix."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__(*findings)
        self.findings = findings

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


def refusal(message: str, fix: str, check: CheckName | None = None) -> JobError:
    return JobError(Finding("error", message, fix, check))


@contextlib.contextmanager
def collecting(findings: list[Finding]) -> Iterator[None]:
    """Add a refusal's findings to the list and go on, so that the user learns of every mistake at once."""
    try:
        yield
    except JobError as error:
        findings += error.findings


def suggestion(word: str, choices: Iterable[str], otherwise: str, cutoff: float = 0.6) -> str:
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return f"Did you mean {nearest[0]}?" if nearest else otherwise
