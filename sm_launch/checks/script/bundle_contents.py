"""What the bundle holds: its size, the script's modules and its requirements."""

import contextlib
import heapq
from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from sm_launch.analysis.control_flow import surely_imported
from sm_launch.analysis.program import Program
from sm_launch.bundle import requirements_file
from sm_launch.bundle.packing import Bundle, select
from sm_launch.catalog.images import Image
from sm_launch.entry_points.hf.releases import release
from sm_launch.errors import Finding
from sm_launch.plan import Plan
from sm_launch.planning.draft import Draft
from sm_launch.redaction import scrub

LARGE_BUNDLE_BYTES = 100_000_000
_MOST_FAULTS = 10


def findings(job: Draft) -> Iterator[Finding]:
    yield from _of_size(job.contents, not job.plan.traits.shares_disk)
    if job.program and job.contents:
        yield from _of_modules(job.program, job.contents, job.plan)
    if not job.plan.task:  # the built-in trainer's requirements are ours
        yield from _of_requirements(job)


def _of_size(contents: Bundle, is_paid: bool) -> Iterator[Finding]:
    sizes = {}
    for name, content in contents.items():
        with contextlib.suppress(OSError):
            sizes[name] = len(content) if isinstance(content, bytes) else content.stat().st_size
    total = sum(sizes.values())
    if total > LARGE_BUNDLE_BYTES:
        largest = heapq.nlargest(5, sizes, key=sizes.__getitem__)
        shown = [name for name in largest if sizes[name] >= total / 100] or largest
        cost = "every host downloads on paid time" if is_paid else "is copied for each run"
        files = ", ".join(f"{name} ({sizes[name] / 1e6:,.1f} MB)" for name in shown)
        message = f"the bundle is {total / 1e6:,.0f} MB, which {cost}. Its largest files: {files}."
        fix = "List what the job does not need in .smignore; data belongs in --data."
        yield Finding("warning", message, fix, "bundle-size")


def _of_modules(program: Program, contents: Bundle, plan: Plan) -> Iterator[Finding]:
    """Only a warning, since the job may find an installed package of that name."""
    names = {path: path.relative_to(program.root).as_posix() for path in program.trees}
    left_out = {path for path, name in names.items() if name not in contents}
    if left_out:
        # A module that holds a credential has a finding of its own.
        left_out -= {program.root / name for name in select(plan).left_out}
    if left_out and (needed := sorted(names[path] for path in left_out & surely_imported(program))):
        more = f" and {len(needed) - 3} more" if len(needed) > 3 else ""
        message = f"{names[program.script]} imports {', '.join(needed[:3])}{more}, which the bundle leaves out."
        fix = "Remove the line of .gitignore or .smignore that lists it, or undo it with ! in .smignore."
        yield Finding("warning", message, fix, "imports")


def _of_requirements(job: Draft) -> Iterator[Finding]:
    image = None if job.plan.sagemaker.image_uri else job.plan.image
    faults = 0

    def shown(text: str) -> str:
        text = scrub(text, job.plan.environment, {})
        return text if len(text) <= 160 else f"{text[:160]}..."

    for line in requirements_file.read(job.contents):
        if fault := line.fault:
            message = f"pip cannot use {line.place} (`{shown(line.text)}`): {shown(fault.reason)}."
            yield Finding("error" if fault.is_certain else "warning", message, shown(fault.fix), "requirements")
            faults += 1
            if faults == _MOST_FAULTS:
                return
        elif image and line.requirement and _replaces_torch(line.requirement, image):
            yield Finding(
                "warning",
                f"{line.place} (`{shown(line.text)}`) replaces the image's torch {image.torch}: each host would "
                "download another on paid time, and lose AWS's build.",
                "Drop the line or its version, or choose the image with pytorch_version.",
                "torch-replaced",
            )


def _replaces_torch(requirement: Requirement, image: Image) -> bool:
    name, (major, minor, _) = requirement.name.lower(), release(image.torch)
    # Each release of torchvision and of torchaudio requires one exact release of torch.
    series = {
        "torchvision": f"0.{minor + (1 if major == 1 else 15)}",
        "torchaudio": f"{0 if major == 1 else major}.{minor}",
    }
    if (name != "torch" and name not in series) or not _applies(requirement, image):
        return False
    if requirement.url:
        return name == "torch"
    # The image's own label, such as +cu124, is not known here.
    wanted = SpecifierSet(",".join(str(each).partition("+")[0] for each in requirement.specifier))
    fitting = [image.torch] if name == "torch" else [f"{series[name]}.{patch}" for patch in range(4)]
    return not any(map(wanted.contains, fitting))


def _applies(requirement: Requirement, image: Image) -> bool:
    python = f"3.{image.python_minor}"
    container = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64", "os_name": "posix"}
    try:
        return not requirement.marker or requirement.marker.evaluate(
            {**container, "python_version": python, "python_full_version": f"{python}.9"}
        )
    except (ValueError, KeyError):
        return False
