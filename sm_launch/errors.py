"""Findings about a job, and the exception that refuses one."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    severity: Literal["error", "warning"]
    message: str
    fix: str

    def __str__(self) -> str:
        return " ".join(f"{self.severity}: {self.message} {self.fix}".splitlines()).rstrip()


class JobError(ValueError):
    """A job was refused before anything started. ``findings`` holds each cause with its fix."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__(*findings)
        self.findings = findings

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


def refusal(message: str, fix: str) -> JobError:
    return JobError(Finding("error", message, fix))


def suggestion(word: str, choices: Iterable[str], otherwise: str) -> str:
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f"Did you mean {nearest[0]}?" if nearest else otherwise
