"""What a call that was written for the SDK means: its image, its processes and its script's arguments."""

import contextlib
import shlex
from collections.abc import Iterator, Mapping

from sm_launch.analysis.program import Program
from sm_launch.analysis.trace import trace
from sm_launch.checks.options.quotes import unwrapped
from sm_launch.entry_points.shared.arguments import SCRIPT_KEY
from sm_launch.errors import refusal


def implied_keys(keywords: Mapping[str, object]) -> dict[str, object]:
    """The job keys that follow from the SDK's keywords. Those that the user gives outrank them."""
    options, distribution = keywords.get("hyperparameters"), keywords.get("distribution")
    keys: dict[str, object] = {}
    if keywords.get("tensorflow_version"):
        raise refusal("tensorflow_version was given, and sm-launch runs PyTorch.", "Use the SDK's own estimator.")
    if "framework_version" in keywords and "transformers_version" not in keywords:
        keys["framework"] = "pytorch"
    if getattr(keywords.get("compiler_config"), "enabled", False):
        keys["smtc"] = True
    # A launcher that is named as the entry point starts the workers itself.
    names_launcher = isinstance(options, dict) and SCRIPT_KEY in options
    if runners(distribution):
        keys["processes"] = "per-gpu"
    elif "entry_point" in keywords and not (names_launcher or keywords.get("smtc")):
        keys["processes"] = "per-host"
    if isinstance(distribution, dict) and "mpi" in runners(distribution):
        keys["procs"] = distribution["mpi"].get("processes_per_host")
    return keys


def runners(distribution: object) -> list[str]:
    """The parts of a ``distribution`` that are enabled, such as ``mpi`` and ``dataparallel``."""
    parts = distribution.items() if isinstance(distribution, dict) else ()
    enabled = [name for name, part in parts if isinstance(part, dict) and part.get("enabled")]
    return enabled + [name for _, part in parts for name in runners(part)]


def toolkit_options(options: Mapping[str, object], program: Program) -> Iterator[tuple[str, object]]:
    """Each option as AWS's toolkit and its shell hand it over, except where they would break the script's parser."""
    declared = [option for reading in trace(program) for option in reading.parser.options if option.is_read]
    counts = {flag.lstrip("-"): option.nargs for option in declared for flag in option.spellings}
    for key, value in options.items():
        takes_one = key in counts and counts[key] is None
        takes_several = counts.get(key) not in (None, "?", 0)
        if isinstance(value, dict):
            yield key, ",".join(f"{name}={each}" for name, each in sorted(value.items()))
        elif isinstance(value, list | tuple) and not takes_several:
            yield key, str(list(value))
        elif (value is None or str(value) == "") and not takes_one:
            yield key, ()
        elif isinstance(value, str) and takes_several:
            with contextlib.suppress(ValueError):
                yield key, shlex.split(value)
        elif isinstance(value, str) and (bare := unwrapped(value)) is not None:
            yield key, bare
