"""Imports that neither the image, the requirements nor the source folder supplies."""

import ast
from collections.abc import Iterator
from pathlib import PurePosixPath

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sm_launch.analysis.control_flow import surely_run
from sm_launch.analysis.program import Program, last_name, needed_by
from sm_launch.bundle import requirements_file
from sm_launch.catalog.image_packages import KNOWN_MODULES, modules_in
from sm_launch.checks.options.transformers_release import installs_more
from sm_launch.errors import Finding, suggestion
from sm_launch.planning.draft import Draft

# The packages of the modules whose names do not show them.
_PACKAGES = {
    "PIL": "pillow",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python",
    "git": "gitpython",
    "hydra": "hydra-core",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
# What these well-known packages bring beside themselves, where some image lacks it.
_HUB = "huggingface_hub safetensors"
_TRANSFORMERS = f"transformers tokenizers regex {_HUB}"
_BRINGS = {
    "accelerate": _HUB,
    "datasets": "huggingface_hub multiprocess xxhash",
    "diffusers": f"regex {_HUB}",
    "evaluate": "datasets huggingface_hub multiprocess xxhash",
    "lightning": "pytorch_lightning lightning_fabric lightning_utilities torchmetrics",
    "nltk": "regex",
    "peft": f"accelerate {_TRANSFORMERS}",
    "pytorch-lightning": "lightning_fabric lightning_utilities torchmetrics",
    "rouge-score": "absl nltk regex",
    "sentence-transformers": _TRANSFORMERS,
    "timm": _HUB,
    "transformers": _TRANSFORMERS,
    "trl": f"accelerate datasets multiprocess xxhash {_TRANSFORMERS}",
    "wandb": "sentry_sdk setproctitle",
    **dict.fromkeys(["bitsandbytes", "deepspeed", "sentencepiece", "seqeval", "tensorboardx"], ""),
}
# The images' Pythons have these, and the one that runs this check may not.
_STANDARD = """aifc asynchat asyncore audioop cgi cgitb chunk crypt imghdr imp lib2to3 mailcap nntplib pipes smtpd
    sndhdr sunau telnetlib tomllib uu xdrlib __main__""".split()


def findings(job: Draft) -> Iterator[Finding]:
    program, image = job.program, job.plan.image
    if not (program and image and job.contents) or job.plan.sagemaker.image_uri:
        return
    in_image = modules_in(image, bool(job.plan.gpus))
    # A script may put any of the bundle's folders on its path.
    shipped = {part.partition(".")[0] for name in job.contents for part in PurePosixPath(name).parts}
    missing = set(program.libraries - in_image - shipped - set(_STANDARD))
    is_sure = not (installs_more(job) or "PYTHONPATH" in job.plan.environment or _changes_imports(program))
    for line in requirements_file.read(job.contents):
        brought = _brought_by(line.requirement, in_image) if line.requirement else None
        is_sure &= brought is not None
        name = line.requirement.name if line.requirement else line.text
        missing = {module for module in missing - (brought or set()) if not _is_named(module, name)}
    for path, node in surely_run(program) if missing else ():
        for module in sorted(needed_by(node) & missing):
            missing.remove(module)
            place = program.place(path, getattr(node, "lineno", 1))
            message = (
                f"{place} imports {module}, which is not in the image ({image}), the source folder or its requirements."
            )
            fix = f"Add {_PACKAGES.get(module, 'its package')} to a requirements.txt in the source folder."
            if module not in KNOWN_MODULES and (typo := suggestion(module, in_image | shipped, "", cutoff=0.85)):
                fix = f"{typo} {fix}"
            yield Finding("error" if is_sure else "warning", message, fix, "imports")


def _brought_by(requirement: Requirement, in_image: set[str]) -> set[str] | None:
    """The modules that come with a requirement, or None if they are not known."""
    name = canonicalize_name(requirement.name)
    if requirement.extras or requirement.url:
        return None
    if name in _BRINGS:
        return set(_BRINGS[name].split())
    is_there = any(name == canonicalize_name(_PACKAGES.get(module, module)) for module in in_image)
    return set() if is_there else None


def _is_named(module: str, requirement: str) -> bool:
    """A package's name usually holds its module's, as python-dateutil does."""
    return any(
        canonicalize_name(name) in canonicalize_name(requirement) for name in (module, _PACKAGES.get(module, module))
    )


def _changes_imports(program: Program) -> bool:
    parts_of_sys = {n.attr for n in program.nodes() if isinstance(n, ast.Attribute) and last_name(n.value) == "sys"}
    runs_pip = "pip" in program.imported or any(text.startswith("pip") and "install" in text for text in program.texts)
    return runs_pip or bool(parts_of_sys & {"path", "modules", "meta_path"} or program.calls("addsitedir"))
