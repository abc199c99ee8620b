"""The bundle that every backend ships: the user's source, our entry points and the manifest."""

import io
import os
import re
import shutil
import tarfile
import time
from pathlib import Path, PurePosixPath

from sm_launch import entry_points
from sm_launch.analysis.program import read_bytes
from sm_launch.bundle.selection import Selection, data_folder, source_folder
from sm_launch.entry_points.host.commands import TOOLKIT_VARIABLES
from sm_launch.entry_points.manifest import LAUNCHERS, MANIFEST, OURS, PACKAGE, Manifest, TrialSet
from sm_launch.errors import refusal
from sm_launch.home import home
from sm_launch.plan import Plan

# Each file's name in the bundle, and its place on disk or its content.
Bundle = dict[str, Path | bytes]

_ENTRY_POINTS = Path(entry_points.__file__).parent
_HANDLERS = "inference.py"
_FORWARDER = '''"""Written by sm-launch: an endpoint imports this file, and the handlers are in another."""

import importlib.util
import os
import sys

_path = os.path.join(os.path.dirname(os.path.abspath(__file__)), {path!r})
sys.path.insert(0, os.path.dirname(_path))
_spec = importlib.util.spec_from_file_location("sm_launch_handlers", _path)
_handlers = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_handlers)


def __getattr__(name):
    if name.endswith("_fn"):
        return getattr(_handlers, name)
    raise AttributeError(name)
'''


def select(plan: Plan) -> Selection:
    """The user's files that are shipped, and the credentials that are not."""
    selection = source_folder(Path(plan.source_dir), plan.script, skip=[home()]) if plan.source_dir else Selection()
    for place, name in plan.dependencies.items():
        if os.path.isdir(place):
            selection.add(source_folder(Path(place), None, skip=[home()]), name)
        else:
            selection.add(data_folder(Path(place)), "")
    # Whoever committed a link must not get to choose which of this machine's files are shipped.
    checkouts = home() / "repositories"
    for name, path in selection.files.items():
        if path.is_relative_to(checkouts):
            checkout = checkouts.joinpath(*path.relative_to(checkouts).parts[:2])
            if not path.resolve().is_relative_to(checkout.resolve()):
                message = f"{name} is a link out of the repository, to {path.resolve()} on this machine."
                raise refusal(message, "Remove it there, or clone the repository and give that as source_dir.")
    return selection


def collect(plan: Plan) -> Bundle:
    selection = select(plan)
    sources = selection.files
    _refuse_clashes(sources, plan.entry_point)
    usual = (name for name in LAUNCHERS.values() if not (name in sources and is_users(sources[name])))
    launchers = {name: _ENTRY_POINTS / name for name in usual}
    launchers[plan.entry_point] = _ENTRY_POINTS / LAUNCHERS[plan.launcher]
    package = {f"{PACKAGE}/{p.relative_to(_ENTRY_POINTS).as_posix()}": p for p in sorted(_ENTRY_POINTS.rglob("*.py"))}
    package[f"{OURS}/sm_launch/__init__.py"] = Path(__file__).parents[1] / "__init__.py"
    bundle: Bundle = {**sources, **launchers, **package}

    # The user's handlers may be in the training script, which may import the checkpoint helper.
    needed = [*sources, *package] if plan.handlers else _needed_by_requirements(sources)
    serving = {name: f"{PACKAGE}/{name}" for name in LAUNCHERS.values()}
    serving.update((name, name) for name in [*needed, *launchers])
    if not plan.handlers:
        ours = (name.removeprefix(f"{PACKAGE}/") for name in package)
        serving.update(
            (name, f"{PACKAGE}/{name}") for name in ours if name.startswith((_HANDLERS, "default_handlers/"))
        )
    elif plan.handlers != _HANDLERS:
        serving[_HANDLERS] = f"{OURS}/forwarder.py"
        bundle[serving[_HANDLERS]] = _FORWARDER.format(path=plan.handlers).encode()
    bundle.update((name, text.encode()) for name, text in plan.generated.items())
    if plan.requirements:
        bundle["requirements.txt"] = "".join(f"{line}\n" for line in plan.requirements).encode()
    bundle[MANIFEST] = _manifest(plan, serving, sorted(selection.wishes)).to_json().encode()
    return bundle


def size(bundle: Bundle) -> int:
    return sum(len(content) if isinstance(content, bytes) else content.stat().st_size for content in bundle.values())


def pack(bundle: Bundle, archive: Path) -> None:
    with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as tar:
        for name, content in bundle.items():
            if isinstance(content, bytes):
                member = tarfile.TarInfo(name)
                member.size, member.mtime = len(content), int(time.time())
                tar.addfile(member, io.BytesIO(content))
            else:
                tar.add(content, name)


def stage(bundle: Bundle, folder: Path) -> None:
    """Lay the bundle out in ``folder`` for the SDK to pack. Large files are linked: the SDK follows links."""
    shutil.rmtree(folder, ignore_errors=True)
    for name, content in bundle.items():
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            target.write_bytes(content)
        elif content.stat().st_size > 1 << 20 and os.name == "posix":
            target.symlink_to(content)
        else:
            shutil.copy(content, target)


def _needed_by_requirements(sources: dict[str, Path]) -> list[str]:
    """An endpoint installs the user's requirements, and a line of them may name any other file."""
    if "requirements.txt" not in sources:
        return []
    is_local = re.search(
        rb"(?m)^\s*(-[rcef]|--(req|con|edit|find)|\.|[\w.-]+/)|file:|\.whl", sources["requirements.txt"].read_bytes()
    )
    return list(sources) if is_local else ["requirements.txt"]


def _manifest(plan: Plan, serving_files: dict[str, str], brought_back: list[str]) -> Manifest:
    return Manifest(
        script=plan.script,
        options=dict(plan.options),
        declared=dict(plan.declared),
        as_typed=list(plan.as_typed),
        inputs=list(plan.inputs),
        workers=plan.procs,
        ungrouped=plan.is_ungrouped,
        xla_spawner=plan.image.xla_spawner if plan.image else None,
        environment={name: value for name, value in plan.environment.items() if name in TOOLKIT_VARIABLES},
        serving_files=serving_files,
        max_run=plan.sagemaker.max_run,
        trials=TrialSet(**plan.trials.model_dump(mode="json")) if plan.trials else None,
        secrets=dict(plan.secrets),
        region=plan.region if plan.secrets else None,
        has_closed_network=plan.has_closed_network and plan.traits.keeps_files_in_s3,
        brought_back=brought_back,
        left_out=_left_out_of_data(plan) if plan.traits.shares_disk and plan.task else {},
        **plan.timeouts.model_dump(),
    )


def _left_out_of_data(plan: Plan) -> dict[str, list[str]]:
    """Hidden files are not listed, since the built-in trainer passes over them by itself."""
    return {
        channel: [name for name in data_folder(Path(place)).left_out if "/." not in f"/{name}"]
        for channel, place in plan.channels.items()
        if os.path.isdir(place)
    }


def is_users(launcher: Path) -> bool:
    """A copy of our launcher, left from a hand-written estimator, is simply brought up to date."""
    source = read_bytes(launcher)
    return source is not None and OURS.encode() not in source


def _refuse_clashes(files: dict[str, Path], entry_point: str) -> None:
    for name, path in files.items():
        if name.split("/")[0] == OURS or (name == entry_point and is_users(path)):
            fix = "Rename it, or list it in .smignore."
            raise refusal(f"{path} has a name that sm-launch uses in the bundle.", fix)
        if clash := next((files[str(each)] for each in PurePosixPath(name).parents if str(each) in files), None):
            message = f"the file {clash} and a folder above {path} have one name in the bundle."
            raise refusal(message, "Rename one, or drop it from dependencies.")
