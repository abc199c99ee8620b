"""Laying flags over a job file over its presets, to give one ``JobSpec``."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel

from sm_launch.config.jobfile import Layer, parse_value, read_job_file
from sm_launch.config.preset_files import Stack, split_names
from sm_launch.entry_points.shared.arguments import options_of
from sm_launch.entry_points.shared.secret_values import is_random
from sm_launch.errors import refusal
from sm_launch.redaction import HIDDEN, scrub
from sm_launch.spec import KEEPING_NULL, MAPPINGS, JobSpec, Origin, ScaleLr, make_spec
from sm_launch.traits import REHEARSED_ON

_LENGTHS = ("max_tokens", "max_steps", "num_train_epochs")
# The options of each group say one thing in different words, so a higher layer's choice replaces a preset's.
_ALTERNATIVES = (_LENGTHS, ("warmup_tokens", "warmup_steps", "warmup_ratio"), ("fp16", "bf16"))
# Each of these options counts a part of what another counts.
_PARTS = {"warmup_tokens": "max_tokens", "freeze_below": "num_layers"}


def combine(
    base: JobSpec | Path | None, flags: Mapping[str, object], settings: Sequence[str] = (), presets: Sequence[str] = ()
) -> JobSpec:
    """``flags`` over ``settings`` (the texts of ``--set``) over a job file or a spec, over all their presets.

    The result extends nothing, so combining it again changes nothing.
    """
    first = _base_layer(base)
    higher = [*map(_setting_layer, settings), Layer({key: value for key, value in flags.items() if value is not None})]
    job_files = [base] if isinstance(base, Path) else []
    stack = Stack(job_files)
    if not any(layer.values.get("extends", ()) is None for layer in higher):
        stack.add(first.values.get("extends"), first.origins.get("extends"), job_files)
    stack.add(list(split_names(presets)))
    for layer in higher:
        stack.add(layer.values.get("extends"), layer.origins.get("extends"))

    job = Layer({})
    for layer in (*stack.layers, first, *higher):
        _lay_over(job, layer)
    _refuse_script_over_task(job)
    if job.values.get("instance") and job.is_from_preset("instance") and not job.values.get("backend"):
        job.values["backend"] = REHEARSED_ON
        job.origins["backend"] = Origin("default", "only a preset names the instance")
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
        return Layer({}) if base is None else read_job_file(base)
    layer = Layer(base.model_dump(exclude_unset=True), dict(base._origins))
    if "backend" in layer.origins and layer.origins["backend"].kind == "default" and base.is_kept_local:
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
    origins = dict.fromkeys(keys, Origin("--set", "--set"))
    return Layer({path[0]: {path[1]: value} if len(path) > 1 else value}, origins)


def _lay_over(job: Layer, layer: Layer) -> None:
    given = {
        key: value.model_dump(exclude_unset=True) if isinstance(value, BaseModel) else value
        for key, value in layer.values.items()
        # `sm-launch sweep` reads a file's sweep.
        if key != "extends" and not (key == "sweep" and key in layer.origins)
    }
    if given.get("arguments") and isinstance(options := given.get("hyperparameters", {}), Mapping):
        # As options they are checked, merged and swept like any others.
        command_line = make_spec({"arguments": given["arguments"]}, layer.origins).arguments
        given["hyperparameters"] = {**options_of(command_line), **options}
    _drop_replaced_options(job, Layer(given))
    _drop_replaced_variables(job, given)
    for key, value in given.items():
        if key in MAPPINGS and isinstance(value, Mapping):
            merged = {**job.mapping(key), **value}
            job.values[key] = {name: each for name, each in merged.items() if each is not None or key in KEEPING_NULL}
            written = [f"{key}.{name}" for name in value]
        else:
            job.values[key] = value
            written = [key, *(name for name in job.origins if name.startswith(f"{key}."))]
        for name in written:
            job.origins.pop(name, None)
    job.origins.update((name, at) for name, at in layer.origins.items() if name.partition(".")[0] in given)


def _drop_replaced_variables(job: Layer, higher: Mapping[str, object]) -> None:
    """A variable is given by value or as a secret, and the higher layer decides which."""
    for key, other in (("secrets", "environment"), ("environment", "secrets")):
        given, lower = higher.get(key), job.values.get(other)
        if isinstance(given, Mapping) and isinstance(lower, dict):
            job.values[other] = {name: value for name, value in lower.items() if given.get(name) is None}


def _drop_replaced_options(job: Layer, higher: Layer) -> None:
    """A preset's option gives way when a higher layer says the same thing in other words."""
    given = higher.mapping("hyperparameters")
    chosen = {key for key, value in given.items() if str(value).lower() not in ("none", "false", "-1")}
    _keep_shares(job, given, chosen)
    for group in _ALTERNATIVES:
        if chosen.intersection(group):
            _drop_presets(job, "hyperparameters", set(group) - set(given))
    ratio = job.origins.get("hyperparameters.warmup_ratio")
    if "warmup_tokens" in given and ratio and ratio.kind == "warm-up share":
        _drop_presets(job, "hyperparameters", {"warmup_ratio"})
    if "lr_scheduler_type" in chosen and given["lr_scheduler_type"] != "cosine" and not job.values.get("script"):
        _drop_presets(job, "hyperparameters", {"min_lr_ratio"})
    _drop_presets(job, "inputs", chosen)
    _drop_presets(job, "hyperparameters", {key for key, place in higher.mapping("inputs").items() if place})

    scale = higher.mapping("scale_lr")
    if any(scale.get(key) for key in ("base_lr", "base_batch", "rule")):
        # The rates of every lower layer go, and not only a preset's, since a rate that is left outranks scale_lr.
        names = {**job.mapping("scale_lr"), **scale}
        for key in (names.get("lr_key") or ScaleLr.model_fields["lr_key"].default, names.get("min_lr_key")):
            job.mapping("hyperparameters").pop(str(key), None)
            job.origins.pop(f"hyperparameters.{key}", None)


def _keep_shares(job: Layer, given: Mapping[str, object], chosen: set[str]) -> None:
    """When a higher layer shrinks the run or the model, a preset's part of it keeps its share."""
    options = job.mapping("hyperparameters")
    for part, whole in _PARTS.items():
        origin = job.origins.get(f"hyperparameters.{part}")
        size, total = _number(options.get(part)), _number(options.get(whole))
        if part in given or not (origin and origin.is_preset and 0 < size < total):
            continue
        share = f"{origin.text}, as the same share of"
        if 0 < _number(given.get(whole)) <= size:
            options[part] = str(int(size / total * _number(given[whole])))
            job.origins[f"hyperparameters.{part}"] = Origin("preset", f"{share} {whole}")
        elif whole in _LENGTHS and whole not in chosen and (whole in given or chosen.intersection(_LENGTHS)):
            # How many tokens that run has is not known here.
            _drop_presets(job, "hyperparameters", {part})
            options["warmup_ratio"] = f"{size / total:.6g}"
            job.origins["hyperparameters.warmup_ratio"] = Origin("warm-up share", f"{share} the run")


def _drop_presets(job: Layer, key: str, names: set[str]) -> None:
    for name in names:
        if job.is_from_preset(f"{key}.{name}"):
            job.mapping(key).pop(name, None)
            del job.origins[f"{key}.{name}"]


def _number(value: object) -> float:
    try:
        return number if math.isfinite(number := float(str(value))) else 0
    except ValueError:
        return 0


def _refuse_script_over_task(job: Layer) -> None:
    for key in ("task", "model"):
        if job.values.get("script") and job.values.get(key) and job.is_from_preset(key):
            raise refusal(
                f"a script was given, but the {key} ({job.origins[key].text}) is for the built-in trainer.",
                "Drop one of them, or add --set task=null --set model=null to give your script the preset's options.",
            )
