"""Which release of Transformers a job gets."""

import ast
import contextlib
import re
import sys
from collections.abc import Iterator
from importlib import metadata

from packaging.utils import canonicalize_name

from sm_launch.analysis.control_flow import surely_run
from sm_launch.analysis.program import Program, text_of
from sm_launch.analysis.training_arguments import UNKNOWN_RELEASE, Release
from sm_launch.bundle import requirements_file
from sm_launch.entry_points.hf.releases import release as numbers
from sm_launch.errors import Finding
from sm_launch.planning.draft import Draft

# Any other package may bring a newer Transformers with it.
_HARMLESS_PACKAGES = """accelerate boto3 datasets deepspeed einops evaluate jiwer matplotlib nltk numpy pandas pillow
    protobuf pyarrow pyyaml rouge-score sacrebleu safetensors scikit-learn scipy sentencepiece seqeval tensorboard
    tensorboardx torch torchaudio torchvision tqdm wandb""".split()
_RUN_COMMANDS = ("system", "run", "call", "check_call", "check_output", "Popen")


def release_of(job: Draft) -> Release:
    plan = job.plan
    version, is_sure = plan.image.transformers if plan.image else None, not plan.sagemaker.image_uri
    if not plan.instance and plan.rehearsal and plan.rehearsal.image and not plan.rehearsal.is_python_given:
        version, is_sure = plan.rehearsal.image.transformers, True
    elif not plan.instance:
        with contextlib.suppress(metadata.PackageNotFoundError):
            version = metadata.version("transformers") if plan.python else None
        is_sure = plan.python == sys.executable
    has_last_word = not ((plan.allocation and plan.allocation.image) or installs_more(job))
    for wanted in (line.requirement for line in requirements_file.read(job.contents)):
        if pin := re.fullmatch(r"transformers(\[.*])?==(\d{1,4}\.\d{1,4}\.\d{1,4})", str(wanted).lower()):
            return Release.nearest(pin[2], has_last_word)
        is_sure &= bool(plan.task) or bool(wanted and canonicalize_name(wanted.name) in _HARMLESS_PACKAGES)
    return Release.nearest(version, is_sure and has_last_word) if version else UNKNOWN_RELEASE


def of_check_min_version(program: Program, release: Release) -> Iterator[Finding]:
    """Hugging Face's examples start by refusing any release before their own."""
    calls = program.calls("check_min_version")
    imports = (node for node in program.nodes() if isinstance(node, ast.ImportFrom))
    modules = {node.module for node in imports if any(alias.name == "check_min_version" for alias in node.names)}
    # Diffusers and Optimum have a function of that name too.
    if not (calls and release.is_sure and modules == {"transformers.utils"}):
        return
    for path, node in surely_run(program):
        least = text_of(node.args[0]) if isinstance(node, ast.Call) and node in calls and node.args else None
        if least and re.fullmatch(r"[0-9]{1,4}\.[\w.]{1,20}", least) and numbers(least) > numbers(release.version):
            message = f"{program.place(path, getattr(node, 'lineno', 1))} needs Transformers {least}"
            fix = f"Take the script from the release v{release.version}, or pin a newer one in requirements.txt."
            yield Finding("error", f"{message}, and this job gets {release.version}.", fix, "imports")


def installs_more(job: Draft) -> bool:
    """Whether a ``setup.py``, or the script by running pip, may bring another release."""
    commands = job.program.calls(*_RUN_COMMANDS) if job.program else []
    texts = (text_of(each) or "" for node in commands for each in ast.walk(node))
    return "setup.py" in job.contents or any(re.search(r"\b(pip3?|install)\b", text) for text in texts)
