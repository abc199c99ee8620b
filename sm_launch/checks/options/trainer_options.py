"""The built-in trainer's options, held against its own parser and the job's release of Transformers."""

import dataclasses
from collections.abc import Iterator

from sm_launch.analysis.training_arguments import Release
from sm_launch.checks.options.transformers_release import release_of
from sm_launch.entry_points.hf.options import extra_packages
from sm_launch.entry_points.hf.options.parsing import Options, parse_for
from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.shared.arguments import to_words
from sm_launch.errors import Finding, suggestion
from sm_launch.planning.draft import Draft

# TrainingArguments itself refuses other values for these. The rest of its choices are only its parser's.
_ENUMS = ("eval_strategy", "evaluation_strategy", "logging_strategy", "save_strategy", "lr_scheduler_type", "optim")


def findings(job: Draft) -> Iterator[Finding]:
    """The trainer's own parser gets each option alone, so that every mistake is reported, and then all together."""
    release, passed = release_of(job), []
    for key, value in job.plan.options.items():
        words = [] if key in job.deferred else to_words({key: value}, {})
        if finding := _refusal(words, release, job.where(f"hyperparameters.{key}")):
            is_ours = key in Options.__dataclass_fields__
            yield dataclasses.replace(finding, severity="error") if is_ours else finding
        else:
            passed += words
    if finding := _refusal(passed, release, "", whole=True):
        # Each of these options passed alone, so what is wrong with them together does not depend on the release.
        yield dataclasses.replace(finding, severity="error")
    if extra_packages.wants_lora(job.plan.options) and (obstacle := extra_packages.lora_obstacle(release.version)):
        message, fix = f"{obstacle}{job.where('hyperparameters.lora_r')}.", "Choose a newer image, or set lora_r to 0."
        yield Finding("error" if release.is_sure else "warning", message, fix, "options")
    image = None if job.plan.sagemaker.image_uri else job.plan.image
    obstacle = extra_packages.quantization_obstacle(image.torch) if image else None
    if obstacle and extra_packages.wants_quantization(job.plan.options):
        message = f"{obstacle}{job.where('hyperparameters.quantization')}."
        yield Finding("error", message, "Choose a newer image or instance, or set quantization to null.", "options")


def _refusal(words: list[str], release: Release, where: str, whole: bool = False) -> Finding | None:
    fields = {name: field for name, field in release.fields.items() if "seq2seq" not in field.marks}
    stock = {name: field.annotation for name, field in fields.items()}
    try:
        values = parse_for(words, stock, lambda name: "optim" in fields and name in fields["optim"].choices, whole)[1]
        for name in _ENUMS:
            choices = fields[name].choices if name in values and name in fields else ()
            if choices and values[name] not in choices:
                choices = (*choices, "lamb") if name == "optim" else choices
                fix = suggestion(str(values[name])[:100], choices, f"It takes {', '.join(choices)}.")
                raise UsageError(f"Transformers {release.version} has no {name} {values[name]!r}. {fix}")
    except (UsageError, RecursionError) as error:
        message, _, fix = str(error).removesuffix(".").rpartition(". ")
        if not message:
            message, fix = fix, "Change it"
        message = message if len(message) < 200 else f"{message[:200]}.."
        fix += "" if fix.endswith("?") else "."
        return Finding("error" if release.is_sure else "warning", f"{message}{where}.", fix, "options")
    return None
