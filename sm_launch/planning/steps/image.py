"""Which training image a job gets."""

from sm_launch.analysis.script_facts import ScriptFacts
from sm_launch.catalog.image_packages import modules_in
from sm_launch.catalog.images import (
    COMPILER_FAMILIES,
    OLDEST_PATCHED_TORCH,
    TRAINING_IMAGES,
    Framework,
    Image,
    has_kernels,
    has_smddp,
    instance_named,
)
from sm_launch.entry_points.hf.releases import OLDEST, release
from sm_launch.entry_points.shared.instances import Instance
from sm_launch.errors import refusal
from sm_launch.plan import Plan
from sm_launch.planning.survey import Survey
from sm_launch.spec import JobSpec

# Only the Hugging Face images have these, or what they are built on.
_HUGGING_FACE = frozenset(
    "transformers trl peft datasets evaluate diffusers tokenizers bitsandbytes sentence_transformers".split()
)


def apply(plan: Plan, spec: JobSpec, survey: Survey) -> Plan:
    instance = plan.hardware
    if not instance:
        return plan
    image = _choose(spec, instance, survey.facts)
    plan = plan.model_copy(update={"image": image})
    if spec.image:
        return plan
    is_refused = (spec.smtc and instance.family not in COMPILER_FAMILIES) or (spec.smddp and not instance.smddp)
    if instance.gpu and not is_refused and not has_kernels(image, instance):
        message = f"the image ({image}) is not built with kernels for the {instance.gpu.name}."
        plan = plan.with_error(message, "Leave the version out to get an image that has them.", "kernels")
    return plan


def _choose(spec: JobSpec, instance: Instance, facts: ScriptFacts) -> Image:
    """The newest image that fits the job. With a custom ``image`` it only says which estimator class to use."""
    framework = _framework(spec, instance, facts)
    images = [i for i in TRAINING_IMAGES if i.framework == framework and bool(i.xla_spawner) == spec.smtc]
    if spec.smddp and not spec.image:
        images = [image for image in images if has_smddp(image, instance)]
    asked = [
        image
        for image in images
        if _matches(image.transformers, spec.transformers_version) and _matches(image.torch, spec.pytorch_version)
    ]
    if not asked:
        wanted = {"Transformers": spec.transformers_version, "torch": spec.pytorch_version}
        kind = "Training Compiler" if spec.smtc else "SMDDP" if spec.smddp else framework
        choices = ", ".join(f"{i.transformers} (torch {i.torch})" if i.transformers else i.torch for i in images)
        versions = " and ".join(f"{name} {text}" for name, text in wanted.items() if text)
        raise refusal(f"there is no {kind} image with {versions}.", f"Choose from {choices}.")
    if framework == "huggingface" and not instance.gpus and not spec.image:
        raise refusal(
            f"AWS has no Hugging Face training image for a CPU instance such as {instance.name}.",
            "Use a GPU instance, or the framework pytorch with transformers in requirements.txt.",
        )
    types = [instance_named(name) for name in spec.instances]
    fitting = [image for image in asked if all(has_kernels(image, each) for each in types)] or asked
    # The newest images hold fewer packages, so a script may need an older one among those that AWS still patches.
    patched = [image for image in fitting if release(image.torch) >= OLDEST_PATCHED_TORCH] or fitting[-1:]
    image = max(reversed(patched), key=lambda each: len(facts.libraries & modules_in(each, bool(instance.gpus))))
    if not spec.script and not spec.image:
        too_old = release(image.transformers) < OLDEST if image.transformers else release(image.torch) < (1, 11)
        if too_old:
            fix = "Leave the version out, or train with a script of your own."
            raise refusal(f"the built-in trainer needs Transformers 4.21.1 or later, and this image has {image}.", fix)
    return image


def _framework(spec: JobSpec, instance: Instance, facts: ScriptFacts) -> Framework:
    if spec.framework or spec.transformers_version:
        return spec.framework or "huggingface"
    if not instance.gpus or (spec.script and not facts.libraries & _HUGGING_FACE):
        return "pytorch"
    candidates = [i for i in TRAINING_IMAGES if i.transformers and bool(i.xla_spawner) == spec.smtc]
    return "huggingface" if any(_matches(i.torch, spec.pytorch_version) for i in candidates) else "pytorch"


def _matches(actual: str | None, asked: str | None) -> bool:
    """``4.21`` matches 4.21.1."""
    return asked is None or f"{actual}.".startswith(f"{asked}.")
