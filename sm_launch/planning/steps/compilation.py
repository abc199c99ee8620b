"""``--compile``: how the wish for ``torch.compile`` reaches the built-in trainer or a user's script."""

from __future__ import annotations

from dataclasses import dataclass, field

from sm_launch.analysis.facts import ScriptFacts
from sm_launch.catalog.images import Image
from sm_launch.entry_points.hf.releases import release
from sm_launch.entry_points.shared.arguments import FALSE_WORDS
from sm_launch.errors import Finding, refusal
from sm_launch.spec import JobSpec

_BACKEND_VARIABLE = "ACCELERATE_DYNAMO_BACKEND"


@dataclass(frozen=True)
class Compiling:
    """What ``--compile`` adds to a job. The user's own options and variables outrank these."""

    options: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    warnings: tuple[Finding, ...] = ()


def choose_compiling(spec: JobSpec, facts: ScriptFacts, image: Image | None) -> Compiling:
    if not spec.compile:
        return Compiling()
    if spec.smtc:
        raise refusal("--compile and --smtc are two compilers, and a job takes one.", "Drop one of them.")
    if image and not spec.image and release(image.torch) < (2, 0):
        fix = "Drop --compile, or choose a version and an instance that have torch 2."
        raise refusal(f"torch.compile needs torch 2, and this job's image has {image}.", fix)
    if not spec.script:
        return _by_option(spec, "torch_compile", "true")
    if facts.compile_option:
        return _by_option(spec, *facts.compile_option)
    if facts.parses_training_arguments:
        return _by_option(spec, "torch_compile", "true")
    if facts.uses_accelerate:
        if (spec.environment.get(_BACKEND_VARIABLE) or "").lower() == "no":
            raise refusal(f"--compile was given, but {_BACKEND_VARIABLE} turns compiling off.", "Drop one of them.")
        return Compiling(environment={_BACKEND_VARIABLE: "inductor"})
    if facts.calls_compile:
        message = f"--compile changes nothing: {spec.script} decides by itself whether to call torch.compile."
        return Compiling(warnings=(Finding("warning", message, "If an option of it does that, set it with --hp."),))
    raise refusal(
        f"--compile cannot reach {spec.script}, which has no --compile option and uses neither Trainer nor Accelerate.",
        "Give it a switch --compile that runs model = torch.compile(model), or drop --compile.",
    )


def _by_option(spec: JobSpec, key: str, value: str | None) -> Compiling:
    spellings = [name for name in spec.hyperparameters if name.replace("-", "_") == key.replace("-", "_")]
    for name in spellings:
        if spec.hyperparameters[name] is None or str(spec.hyperparameters[name]).lower() in FALSE_WORDS:
            where = spec._where(f"hyperparameters.{name}")
            raise refusal(f"--compile was given, but the option {name}{where} turns it off.", "Drop one of them.")
    if spellings:
        return Compiling()
    if value is None:
        raise refusal(f"the option --{key} of {spec.script} takes one of its own choices.", f"Add --hp {key}=CHOICE.")
    return Compiling(options={key: value})
