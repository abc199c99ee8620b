"""Laying flags over a job file over its presets, to give one ``JobSpec``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from sm_launch.config.jobfile import parse_value, read_job_file
from sm_launch.config.overrides import give_way
from sm_launch.config.preset_files import PRESET, Layer, Stack, split_names
from sm_launch.entry_points.shared.secret_values import is_random
from sm_launch.errors import refusal
from sm_launch.redaction import HIDDEN, scrub
from sm_launch.spec import JobSpec, make_spec
from sm_launch.traits import REHEARSED_ON

# In these a null is kept, to leave out a default too.
_KEEPING_NULL = ("data", "inputs", "hyperparameters", "environment", "secrets", "nccl", "slurm")
MAPPINGS = (*_KEEPING_NULL, "tags", "launcher", "scale_lr")
# The origin of `backend: local` where nobody wrote it.
ONLY_A_PRESET = "only a preset names the instance"


def combine(
    base: JobSpec | Path | None, flags: Mapping[str, Any], settings: Sequence[str] = (), presets: Sequence[str] = ()
) -> JobSpec:
    """``flags`` over ``settings`` (the texts of ``--set``) over a job file or a spec, over all their presets.

    The result extends nothing, so combining it again changes nothing.
    """
    first = _base_layer(base)
    higher = [*map(_setting_layer, settings), Layer({key: value for key, value in flags.items() if value is not None})]
    stack = Stack(base if isinstance(base, Path) else None)
    if not any(layer.values.get("extends", ()) is None for layer in higher):
        stack.add(first.values.get("extends"), first.origins.get("extends"), by_job_file=True)
    stack.add(list(split_names(presets)), None)
    for layer in higher:
        stack.add(layer.values.get("extends"), layer.origins.get("extends"))

    job = Layer({})
    for layer in (*stack.layers, first, *higher):
        _lay_over(job, layer)
    _refuse_script_over_task(job)
    if _is_from_preset(job, "instance") and not job.values.get("backend"):
        job.values["backend"], job.origins["backend"] = REHEARSED_ON, ONLY_A_PRESET
    return make_spec(job.values, job.origins)


def split_pair(text: str, flag: str, form: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        # A token may have been pasted without its name.
        shown = HIDDEN if is_random(text) else scrub(text, {}, {})[:80]
        raise refusal(f"{flag} {shown!r} is not of the form {form}.", f"Write {flag} {form}.")
    return key, value


def _base_layer(base: JobSpec | Path | None) -> Layer:
    if not isinstance(base, JobSpec):
        return Layer({}) if base is None else Layer(*read_job_file(base))
    layer = Layer(base.model_dump(exclude_unset=True), dict(base._origins))
    if layer.origins.get("backend") == ONLY_A_PRESET and base.is_kept_local:
        # It is decided anew, since the user may name an instance this time.
        del layer.values["backend"], layer.origins["backend"]
    return layer


def _setting_layer(setting: str) -> Layer:
    key, text = split_pair(setting, "--set", "KEY.SUBKEY=VALUE")
    # An option's own name may have dots in it.
    path = tuple(key.split(".", 1))
    value = parse_value(text, path, f"--set {key}")
    if key == "extends" and isinstance(value, str):
        value = list(split_names([value]))
    if key == "sweep":
        raise refusal("there is no job key sweep (--set).", "Write it in the job file, or use --grid.")
    keys = [key, *(f"{key}.{name}" for name in (value if isinstance(value, dict) else ()))]
    # Only the flags --nodes and --procs enlarge a rehearsal, so --set needs an origin.
    return Layer({path[0]: {path[1]: value} if len(path) > 1 else value}, dict.fromkeys(keys, "--set"))


def _lay_over(job: Layer, layer: Layer) -> None:
    given = {
        key: value.model_dump(exclude_unset=True) if isinstance(value, BaseModel) else value
        for key, value in layer.values.items()
        # `sm-launch sweep` reads a file's sweep.
        if key != "extends" and not (key == "sweep" and key in layer.origins)
    }
    give_way(job, given)
    _replace_variables(job, given)
    for key, value in given.items():
        merges = key in MAPPINGS and isinstance(value, Mapping)
        if merges:
            lower = job.values.get(key)
            merged = {**(lower if isinstance(lower, dict) else {}), **value}
            job.values[key] = {name: each for name, each in merged.items() if each is not None or key in _KEEPING_NULL}
            written = [f"{key}.{name}" for name in value]
        else:
            job.values[key] = value
            written = [key, *(name for name in job.origins if name.startswith(f"{key}."))]
        for name in written:
            job.origins.pop(name, None)
    job.origins.update((name, at) for name, at in layer.origins.items() if name.partition(".")[0] in given)


def _replace_variables(job: Layer, higher: Mapping[str, Any]) -> None:
    """A variable is given by value or as a secret, and the higher layer decides which."""
    for key, other in (("secrets", "environment"), ("environment", "secrets")):
        given, lower = higher.get(key), job.values.get(other)
        if isinstance(given, Mapping) and isinstance(lower, dict):
            job.values[other] = {name: value for name, value in lower.items() if given.get(name) is None}


def _is_from_preset(job: Layer, key: str) -> bool:
    return bool(job.values.get(key)) and job.origins.get(key, "").startswith(PRESET)


def _refuse_script_over_task(job: Layer) -> None:
    for key in ("task", "model"):
        if job.values.get("script") and _is_from_preset(job, key):
            raise refusal(
                f"a script was given, but the {key} ({job.origins[key]}) is for the built-in trainer.",
                "Drop one of them, or add --set task=null --set model=null to give your script the preset's options.",
            )
