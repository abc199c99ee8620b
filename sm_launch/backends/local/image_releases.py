"""The interpreter of a rehearsal, made as much like the job's image as this machine allows."""

import functools
import importlib.util
import re
import shutil
import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sm_launch.backends.local.environments import Environment, Releases, releases_of
from sm_launch.backends.local.overlay import InstallError
from sm_launch.catalog.image_packages import modules_in, pinned_packages
from sm_launch.catalog.images import TRAINING_IMAGES, Image
from sm_launch.console import Console
from sm_launch.entry_points.hf.releases import FAST_PATH_SINCE, release
from sm_launch.errors import refusal
from sm_launch.plan import Plan
from sm_launch.planning.builtin_trainer import LIGER_PIN

# Every image has these, and scripts take them for granted.
_IN_EVERY_IMAGE = "boto3 matplotlib numpy pandas pillow psutil pyyaml scikit-learn scipy torchvision tqdm".split()
_WITH_TRANSFORMERS = ("protobuf", "sentencepiece", "tensorboard")
_COMPILED_FOR_TORCH = {"torch", "triton", "nvidia", "cuda", "flash_attn", "apex", "transformer_engine", "horovod"}
# A release of one of these works only with those of the others that are of its own time.
_OF_ONE_TIME = "transformers tokenizers huggingface-hub accelerate peft datasets trl diffusers".split()
_OF_THE_TRAINER = ("transformers", "tokenizers", "huggingface_hub", "accelerate", "peft", "safetensors")
# The oldest Transformers whose tokenizers has a build for a Python. Those before 4.26 do not run on torch 2.
_OLDEST_ON = {(3, 13): (4, 46), (3, 12): (4, 34), (3, 10): (4, 26)}
_packages_here = functools.cache(metadata.packages_distributions)


def provide(plan: Plan, console: Console) -> Plan:
    """The plan with the interpreter that has its image's releases, which is built now if this is its first use."""
    assert plan.rehearsal
    if not (choices := _choices(plan)):
        return plan
    chosen = next((each for each in choices if each.is_built), None) or _build(choices, console)
    return plan.model_copy(update={"rehearsal": plan.rehearsal.model_copy(update={"python": chosen.python})})


def describe(plan: Plan) -> str:
    """What the rehearsal runs on, and how that differs from the job. Nothing is built."""
    assert plan.rehearsal
    image, choices = plan.rehearsal.image, _choices(plan)
    chosen = next((each for each in choices if each.is_built), None)
    here = releases_of(chosen.python if chosen else plan.rehearsal.python)
    if not here or not (image or choices or plan.sagemaker.image_uri):
        return ""
    named = (line.removeprefix("transformers==") for line in plan.pinned if line.startswith("transformers=="))
    required = next(named, plan.required_transformers)
    if choices and not image:
        nearest = _nearest(plan, _image_for_pins(plan))
        here = here._replace(transformers=required or nearest.transformers)
        return f"{_listed(here)}\nrequirements.txt pins old releases, so it gets the packages of an image ({nearest})."
    if not image:
        return f"{_listed(here)}, from {plan.rehearsal.python}\nThose of your own image are not known, and may differ."
    there = Releases(f"3.{image.python_minor}", image.torch, required or _pins(plan, image).get("transformers"))
    if choices and not chosen:
        here = here._replace(transformers=_pins(plan, _nearest(plan, image)).get("transformers"))
    # A script's own requirements may bring Transformers to an image that has none.
    here = here._replace(transformers=there.transformers and (required or here.transformers))
    lines = [_listed(here) if choices else f"{_listed(here)}, from {plan.rehearsal.python}"]
    same = (ours and theirs and release(ours) == release(theirs) for ours, theirs in zip(here, there, strict=True))
    if other := _listed(Releases(*("" if is_same else each or "" for each, is_same in zip(there, same, strict=True)))):
        lines.append(f"That differs from the job, which gets {other}.")
    if len(choices) > 1 and not chosen:
        lines.append("The image's Python and torch are used instead if pip finds a CPU build of that torch.")
    return "\n".join(lines)


def _listed(releases: Releases) -> str:
    named = {"Transformers": releases.transformers, "torch": releases.torch, "Python": releases.python}
    return ", ".join(f"{name} {version.partition('+')[0]}" for name, version in named.items() if version)


def _choices(plan: Plan) -> list[Environment]:
    """The most faithful first. The last has sm-launch's own Python and torch, and needs only small packages."""
    assert plan.rehearsal
    image, has_old_pins = plan.rehearsal.image, bool(_old_pins(plan))
    if plan.rehearsal.is_python_given or not (image or (has_old_pins and not plan.sagemaker.image_uri)):
        return []
    nearest = _nearest(plan, image or _image_for_pins(plan))
    laid_over = Environment(sys.executable, _requirements(plan, nearest))
    if has_old_pins:
        # pip would leave this machine's newer packages beside the old ones, since few releases set upper limits.
        packages = (line for line in _whole(plan, nearest) if not line.startswith("torch"))
        laid_over = Environment(sys.executable, tuple(packages), is_overlay=False, borrows_torch=True)
    if not image:
        return [laid_over]
    python = _find_python(f"3.{image.python_minor}")
    # GPUs and XLA need the torch that the user has installed for them.
    if not python or plan.rehearsal.gpus or importlib.util.find_spec("torch_xla"):
        return [laid_over]
    torch = f"torch=={image.torch}" if sys.platform == "darwin" else f"torch=={image.torch}+cpu"
    return [Environment(python, (torch, *_whole(plan, image)), is_overlay=False), laid_over]


def _whole(plan: Plan, image: Image) -> tuple[str, ...]:
    """As much of an image as the job may use, for an environment that sees no other packages."""
    # Liger would bring Triton, which is large and of no use on a CPU.
    own = [line for line in plan.requirements if line != LIGER_PIN]
    wanted = (*_requirements(plan, image), *own, *_IN_EVERY_IMAGE)
    more = list(_WITH_TRANSFORMERS) if image.transformers and not plan.task else []
    # A module's name does not tell its package's, but an installed one does.
    for module in sorted(modules_in(image, has_gpus=False).intersection(plan.libraries) - _COMPILED_FOR_TORCH):
        names = map(canonicalize_name, _packages_here().get(module, ()))
        more += [name for name in names if not any(canonicalize_name(Requirement(w).name) == name for w in wanted)]
    more += ["numpy<2", "pandas<3", "pyarrow<21", "setuptools<81"] if release(image.torch) < (2, 3) else []
    more += ["deepspeed", "ninja"] if plan.zero is not None else []
    return tuple(dict.fromkeys([*wanted, *more]))


def _old_pins(plan: Plan) -> list[Requirement]:
    """The script's limits on Transformers and its companions that this machine's releases are past."""
    limits = (limit for limit in map(Requirement, plan.pinned) if limit.name in _OF_ONE_TIME)
    return [each for each in limits for here in metadata.distributions(name=each.name) if _is_past(here.version, each)]


def _is_past(version: str, limit: Requirement) -> bool:
    (bound,) = limit.specifier
    return not bound.contains(version, prereleases=True) and release(version) >= release(bound.version.rstrip(".*"))


def _image_for_pins(plan: Plan) -> Image:
    """For a job that names no image, the newest that its requirements take nothing back in, or else the oldest."""
    images, limits = [each for each in TRAINING_IMAGES if each.transformers], _old_pins(plan)
    for image in reversed(images):
        pins = pinned_packages(image)
        if not any(_is_past(pins.get(limit.name.replace("-", "_"), "0"), limit) for limit in limits):
            return image
    return images[0]


def _build(choices: list[Environment], console: Console) -> Environment:
    *better, last = choices
    if better or last.requirements:
        console.say(f"Installing the image's releases in {last.folder.parent}; this happens once.")
    for each in better:
        try:
            each.build(console)
        except InstallError:
            console.say(f"  pip could not install {each.requirements[0]}, so this machine's Python and torch stay.")
        else:
            console.say("  The rehearsal has the image's Python and torch.")
            return each
    if last.requirements and not importlib.util.find_spec("torch"):
        # pip would fetch one unasked, which on Linux is gigabytes of CUDA.
        fix = "Install sm-launch with its extra `local`, or name another interpreter with --python."
        raise refusal(f"a rehearsal needs torch, which {last.base} lacks.", fix)
    try:
        last.build(console)
    except InstallError as error:
        raise refusal(
            f"the releases of the job's image could not be installed: {str(error).rstrip('.')}.",
            f"Try again with a package index in reach, or rehearse on other releases with --python {sys.executable}",
        ) from None
    return last


def _nearest(plan: Plan, image: Image) -> Image:
    """The image itself, unless its Transformers cannot run on sm-launch's own Python and torch."""
    oldest = next(least for python, least in _OLDEST_ON.items() if sys.version_info >= python)
    version = _pins(plan, image).get("transformers")
    if not version or release(version) >= oldest:
        return image
    least = FAST_PATH_SINCE if plan.task else oldest
    return next(each for each in TRAINING_IMAGES if each.transformers and release(each.transformers) >= least)


def _pins(plan: Plan, image: Image) -> dict[str, str]:
    """The image's releases, and over them those that the built-in trainer installs there."""
    assert plan.rehearsal
    lines = plan.requirements if image == plan.rehearsal.image else ()
    installed = ((match[1], match[2]) for line in lines if (match := re.fullmatch(r"(\w+)==(\S+)", line)))
    pins = {**pinned_packages(image), **dict(installed)}
    return {name: version for name, version in pins.items() if name in _OF_THE_TRAINER or not plan.task}


def _requirements(plan: Plan, image: Image) -> tuple[str, ...]:
    pins = _pins(plan, image)
    lines = [f"{name}=={version}" for name, version in pins.items()]
    # Old releases set no upper limits, and fail on what has come out since.
    if pins and "huggingface_hub" not in pins:
        lines.append("huggingface_hub<0.26")
    if "datasets" in pins and release(pins["datasets"]) < (3,):
        lines += ["numpy<2", "pyarrow<21", "scipy"]
    return tuple(lines)


def _find_python(version: str) -> str | None:
    for python in filter(None, (sys.executable, shutil.which(f"python{version}"))):
        # pyenv has a shim on PATH also for versions that are not active.
        if (found := releases_of(python)) and found.python == version:
            return python
    return None
