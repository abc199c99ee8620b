"""The script to run and its arguments, from the manifest, the hyperparameters and the command line."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Sequence

from ..manifest import DATA_ROOT, Manifest, input_channel, read_manifest
from ..shared import folders
from ..shared.arguments import SCRIPT_KEY, Value, from_toolkit, is_for_script, overridden, to_words, typed
from ..shared.failure_reasons import LaunchError

# Linux refuses to start a process with an environment variable of 128 KiB.
_MOST_VARIABLE_BYTES = 120_000


@dataclass(frozen=True)
class ScriptCall:
    launcher: Path
    script: str
    arguments: list[str]
    manifest: Manifest
    bundled: bool
    # Each input's path on this host.
    inputs: dict[str, str] = field(default_factory=dict)
    # Whether a tuner started it.
    is_tuned: bool = False
    # The SDK names it for a job on SageMaker, and nothing else does.
    region: str | None = None

    def hyperparameter_variables(self) -> dict[str, str]:
        """``SM_HPS`` and ``SM_HP_*`` with the options that only the manifest carries."""
        if "SM_HPS" not in os.environ:
            return {}
        known = json.loads(os.environ["SM_HPS"])
        options = self.manifest.options.items()
        rest = {k: typed(v) for k, v in options if k not in known and v is not None and is_for_script(k)}
        rest.update(self.inputs)
        variables = {f"SM_HP_{key.upper()}": as_variable(value) for key, value in rest.items()}
        variables["SM_HPS"] = as_variable({**known, **rest})
        return variables if rest and len(variables["SM_HPS"]) < _MOST_VARIABLE_BYTES else {}


def as_variable(data: object) -> str:
    """Data as AWS's toolkit writes it into an ``SM_*`` variable."""
    if data is None or isinstance(data, str):
        return data or ""
    return json.dumps(data, sort_keys=True, separators=(",", ":"))


def read_script_call(launcher: Path, argv: Sequence[str], forced: dict[str, str] | None = None) -> ScriptCall:
    """The options in ``forced`` outrank all others."""
    manifest = read_manifest(launcher.parent)
    hyperparameters = _read_hyperparameters()
    named, words = from_toolkit(argv)
    settings = manifest or Manifest(
        join_timeout=_seconds("SM_LAUNCH_JOIN_TIMEOUT", Manifest.join_timeout),
        stall_timeout=_seconds("SM_LAUNCH_STALL_TIMEOUT", Manifest.stall_timeout),
        stop_timeout=_seconds("SM_LAUNCH_STOP_TIMEOUT", Manifest.stop_timeout),
    )
    options = overridden(settings.options, hyperparameters)
    inputs = _input_paths({key: options.get(key) for key in settings.inputs})
    options.update({**inputs, **(forced or {})})
    # With a manifest, the toolkit's words are only the hyperparameters again, perhaps mangled by a shell.
    if manifest and hyperparameters:
        named, words = None, to_words(options, settings.declared, settings.as_typed)
    elif manifest or not words:
        words = to_words(options, settings.declared, settings.as_typed) + words
    script = named or str(options.get(SCRIPT_KEY) or settings.script)
    if not os.path.isfile(script):
        if not (launcher.parent / script).is_file():
            raise LaunchError(
                f"The training script {script} is not in {os.getcwd()}. "
                f"Put it in the source folder, or name it in the hyperparameter {SCRIPT_KEY}."
            )
        script = str(launcher.parent / script)
    if os.path.samefile(script, launcher):
        raise LaunchError(f"{SCRIPT_KEY} names the launcher itself. Name the script that trains.")
    is_tuned = "_tuning_objective_metric" in hyperparameters and "TRAINING_JOB_NAME" in os.environ
    region = str(hyperparameters.get("sagemaker_region", "")).strip('"') or None
    return ScriptCall(launcher, script, words, settings, manifest is not None, inputs, is_tuned, region)


def _input_paths(planned: dict[str, Value]) -> dict[str, str]:
    paths = {}
    for option, value in planned.items():
        channel = input_channel(option)
        usual = f"{DATA_ROOT}/{channel}"
        if not (isinstance(value, str) and f"{value}/".startswith(f"{usual}/")):
            continue  # A hyperparameter has given the option another value.
        folder = Path(os.environ.get(f"SM_CHANNEL_{channel.upper()}") or usual)
        if not folder.is_dir():
            raise LaunchError(f"The input {option} is not on this host. Give the job the channel {channel}.")
        # An S3 location without a last slash may turn out to be a folder.
        path = folder / value[len(usual) + 1 :]
        paths[option] = str(path if path.exists() else folder)
    return paths


def _read_hyperparameters() -> dict[str, object]:
    config = folders.config()
    if config is None or not (config / "hyperparameters.json").exists():
        return {}
    path = config / "hyperparameters.json"
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise LaunchError(f"{path} is broken: {error}. It must hold one JSON object.") from None


def _seconds(variable: str, default: float) -> float:
    try:
        return float(os.environ.get(variable) or default)
    except ValueError:
        raise LaunchError(f"{variable} is {os.environ[variable]!r}. Set it to a number of seconds.") from None
