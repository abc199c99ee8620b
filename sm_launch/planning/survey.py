"""Everything that ``resolve`` needs from disk and the environment, read once beforehand."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from sm_launch import names
from sm_launch.analysis.process_model import Processes, read_processes
from sm_launch.analysis.program import Program, located, read_bytes, read_program
from sm_launch.analysis.script_facts import ScriptFacts, has_handlers, read_script
from sm_launch.aws import clients, configuration
from sm_launch.aws.s3 import split_uri
from sm_launch.bundle import downloads
from sm_launch.bundle.packing import is_users
from sm_launch.bundle.selection import holds_data, is_shipped
from sm_launch.catalog import prices
from sm_launch.catalog.images import instance_named
from sm_launch.catalog.model_shapes import ModelShape
from sm_launch.catalog.prices import Price
from sm_launch.entry_points.manifest import LAUNCHERS, input_channel
from sm_launch.entry_points.shared.tasks import TASKS
from sm_launch.entry_points.startup.supervised_host import visible_gpus, xla_spawners
from sm_launch.errors import Finding, collecting, refusal, suggestion
from sm_launch.home import home, write_atomically
from sm_launch.plan import MODEL_CHANNEL
from sm_launch.planning import builtin_trainer, repositories
from sm_launch.planning.workload import GivenOptions, model_shape
from sm_launch.spec import BackendName, JobSpec, local_path, without_login
from sm_launch.traits import REHEARSED_ON, SUBMITTED_TO, Traits, traits_of

Purpose = Literal["dry-run", "check", "check-online", "start"]
_FIND_XLA = "import importlib.util as u; print(u.find_spec('torch_xla').submodule_search_locations[0])"


@dataclass(frozen=True)
class Network:
    """A job's network on SageMaker, which its defaults file may set too."""

    is_isolated: bool = False
    subnets: tuple[str, ...] = ()

    @property
    def is_closed(self) -> bool:
        return self.is_isolated or bool(self.subnets)


@dataclass(frozen=True)
class Survey:
    stamp: str
    python: str = sys.executable
    source_dir: str | None = None
    dependencies: dict[str, str] = field(default_factory=dict)
    repository: str | None = None
    script: str | None = None
    handlers: str | None = None
    taken_names: tuple[str, ...] = ()
    has_requirements: bool = False
    facts: ScriptFacts = field(default_factory=ScriptFacts)
    processes: Processes = field(default_factory=Processes)
    channels: dict[str, str] = field(default_factory=dict)
    # The channels that have to be downloaded: each one's whole address, and what to call it.
    urls: dict[str, tuple[str, str]] = field(default_factory=dict)
    # Each input's name within its channel, which is empty for a folder.
    input_names: dict[str, str] = field(default_factory=dict)
    uses_sample: bool = False
    output_dir: str | None = None
    role: str | None = None
    region: str | None = None
    network: Network = Network()
    gpus: tuple[str, ...] = ()
    xla_is_single: bool = False
    program: Program | None = None
    # Of the built-in trainer's model, where it can be told from here.
    model_shape: ModelShape | None = None
    price: Price | None = None
    # The absolute path of an image that is a file.
    image_file: str | None = None
    findings: tuple[Finding, ...] = ()


def survey(spec: JobSpec, purpose: Purpose = "dry-run") -> Survey:
    """Never refuses: what is wrong is in ``findings``."""
    found: list[Finding] = []
    is_for_sagemaker = traits_of(choose_backend(spec, spec.role)).has_sagemaker_containers
    uses_sample = not (spec.script or any(spec.data.values()) or (spec.task and TASKS[spec.task].data_wanted))
    channels, urls = {"train": str(_sample_text())} if uses_sample else {}, {}
    for name, (place, what) in _places(spec).items():
        if downloads.is_url(place):
            channels[name], urls[name] = downloads.shown(place), (place, what)
            continue
        channels[name] = place if "://" in place.removeprefix("file://") else str(local_path(place))
        with collecting(found):
            _check_place(place, what)
    # Each of these keeps its value here if looking for it is refused.
    root = script = program = output_dir = region = price = repository = None
    dependencies: dict[str, str] = {}
    facts, processes = ScriptFacts(), Processes()
    python, role, network = sys.executable, spec.role, Network()
    with collecting(found):
        if spec.git_config:
            checkout = repositories.check_out(spec.git_config)
            repository = f"{without_login(spec.git_config.repo)} at {checkout.name[:12]}"
            spec = _within(checkout, spec, repository)
        elif spec.source_dir and spec.source_dir.startswith("s3://"):
            repository = spec.source_dir
            folder = repositories.download(repository, clients.client("s3", spec.region))
            spec = spec.model_copy(update={"source_dir": str(folder)})
        dependencies = _find_dependencies(spec)
        if spec.script:
            root, script = _find_script(spec)
            if script.suffix == ".sh":
                facts = _read_shell_script(script, root, dependencies)
                processes = Processes(spawns="as a shell script", knows_hosts=True)
            else:
                program = read_program(script, root, dependencies)
                facts, processes = read_script(program), read_processes(program, spec.hyperparameters)
    with collecting(found):
        in_image = spec.image and not is_for_sagemaker
        python = spec.python or "python3" if in_image else _find_python(spec)
    with collecting(found):
        output_dir = _check_output_dir(spec)
    if spec.instance and is_for_sagemaker:
        with collecting(found):
            role, region = role or configuration.configured_role(), configuration.configured_region()
            network = _network(spec)
        online = may_ask_aws(purpose, traits_of(choose_backend(spec, role)))
        price = prices.find(instance_named(spec.instances[0]).name, spec.region or region, "training", online)
    options = GivenOptions(builtin_trainer.options(spec, is_default_job=False))
    return Survey(
        stamp=names.new_stamp(),
        python=python,
        xla_is_single=spec.smtc and is_for_sagemaker and _xla_is_single(python),
        source_dir=str(root) if root else None,
        dependencies=dependencies,
        repository=repository,
        script=script.relative_to(root).as_posix() if root and script else None,
        handlers=_find_handlers(root, script) if root and script else None,
        taken_names=tuple(n for n in LAUNCHERS.values() if root and is_users(located(n, root, dependencies))),
        has_requirements=bool(root and located("requirements.txt", root, dependencies).is_file()),
        facts=facts,
        processes=processes,
        program=program,
        channels=channels,
        urls=urls,
        input_names={option: _file_name(place) for option, place in spec.inputs.items() if place},
        uses_sample=uses_sample,
        output_dir=output_dir,
        role=role,
        region=spec.region or region,
        network=network,
        gpus=tuple(visible_gpus()) if spec.procs else (),
        model_shape=None if spec.script else model_shape(options, channels.get(MODEL_CHANNEL)),
        price=price,
        image_file=str(local_path(spec.image)) if spec.image and _is_image_file(spec.image) else None,
        findings=tuple(found),
    )


def choose_backend(spec: JobSpec, role: str | None) -> BackendName:
    return spec.backend or (SUBMITTED_TO if spec.instance and role else REHEARSED_ON)


def may_ask_aws(purpose: Purpose, traits: Traits) -> bool:
    return purpose == "check-online" or (purpose == "start" and traits.is_billed)


def channel_place(place: str, channel: str) -> str:
    """An S3 location as it is, or the absolute path of local data that exists."""
    return _check_place(place, f"the data of the channel {channel}")


def _network(spec: JobSpec) -> Network:
    subnets = spec.subnets or configuration.job_default("VpcConfig", "Subnets")
    is_isolated = configuration.job_default("EnableNetworkIsolation") is True
    return Network(is_isolated, tuple(subnets) if isinstance(subnets, list | tuple) else ())


def _places(spec: JobSpec) -> dict[str, tuple[str, str]]:
    """Each channel's place as it was given, and what a message calls it."""
    given = [(name, place, f"the data of the channel {name}", f"data.{name}") for name, place in spec.data.items()]
    if spec.model and not spec.script and is_place(spec.model):
        given.append((MODEL_CHANNEL, spec.model, f"the data of the channel {MODEL_CHANNEL}", "model"))
    given += [(input_channel(key), place, f"the input {key}", f"inputs.{key}") for key, place in spec.inputs.items()]
    return {name: (place, what + spec._where(key)) for name, place, what, key in given if place}


def _file_name(place: str) -> str:
    if "://" in place.removeprefix("file://"):
        return downloads.file_name(place) if downloads.is_url(place) else split_uri(place)[1].rpartition("/")[2]
    return "" if os.path.isdir(local_path(place)) else local_path(place).name


def _check_place(place: str, what: str) -> str:
    if place.startswith("s3://"):
        return place
    if "://" in place.removeprefix("file://"):
        message = f"{what} is at an address of the kind {place.partition('://')[0]}, which is not read here."
        raise refusal(message, "Download it, and give its path.")
    path = local_path(place)
    if not (os.path.isfile(path) or os.path.isdir(path)):
        raise refusal(f"{what} is not at {place}.", _nearest(path))
    if not os.access(path, os.R_OK):
        raise refusal(f"{what}, {place}, cannot be read.", "Check its permissions.")
    if not holds_data(path):
        raise refusal(f"{what}, {place}, is empty.", "Check the path.", "data")
    return str(path)


def is_place(model: str) -> bool:
    """Anything else is a name on the hub."""
    return model.startswith(("s3://", "/", ".", "~")) or os.path.exists(model)


def _is_image_file(image: str) -> bool:
    return image.startswith(("/", ".", "~")) or image.endswith((".sqsh", ".squashfs"))


def _within(checkout: Path, spec: JobSpec, repository: str) -> JobSpec:
    """The spec with its paths taken from the repository's top, as the SDK takes them."""
    if not spec.script:
        raise refusal("git_config was given without a script.", "Name the script in the repository that trains.")

    def find(what: str, *names: str) -> str:
        paths = [os.path.join(checkout, name) for name in names]
        if found := next(filter(os.path.exists, paths), None):
            return found
        raise refusal(f"{repository} has no {what} {names[0]}.", _nearest(Path(paths[0])))

    paths = {
        "source_dir": spec.source_dir and find("folder", spec.source_dir),
        "script": find("script", os.path.join(spec.source_dir or "", spec.script), spec.script),
        "dependencies": tuple(find("dependency", name) for name in spec.dependencies),
    }
    return spec.model_copy(update=paths)


def _find_dependencies(spec: JobSpec) -> dict[str, str]:
    """As in the SDK, the files of a folder that is written with a last slash go to the bundle's top."""
    found = {}
    for given in spec.dependencies:
        path = local_path(given)
        if not os.path.exists(path):
            raise refusal(f"the dependency {given} is not there{spec._where('dependencies')}.", _nearest(path))
        found[str(path)] = "" if path.is_dir() and os.path.basename(given) in ("", ".") else path.name
    return found


def _find_script(spec: JobSpec) -> tuple[Path, Path]:
    script = local_path(spec.script or "")
    root = local_path(spec.source_dir) if spec.source_dir else script.parent
    if spec.source_dir:
        if not os.path.isdir(root):
            message = f"the source folder {spec.source_dir} is not there{spec._where('source_dir')}."
            raise refusal(message, _nearest(root))
        if not (os.path.isfile(script) and script.is_relative_to(root)) and os.path.isfile(root / str(spec.script)):
            script = local_path(str(root / str(spec.script)))
    if not os.path.isfile(script):
        state = "is a folder" if os.path.isdir(script) else "is not there"
        raise refusal(f"the script {spec.script} {state}{spec._where('script')}.", _nearest(script))
    if script.suffix not in (".py", ".sh"):
        raise refusal(f"the script {spec.script} is not a .py or .sh file.", "Name one; a job file goes after -f.")
    if not script.is_relative_to(root):
        if not script.parent.resolve().is_relative_to(root.resolve()):
            message = f"the script {spec.script} is outside the source folder {root}."
            raise refusal(message, "Give a folder that holds it.")
        script = root / script.parent.resolve().relative_to(root.resolve()) / script.name
    return root, script


def _read_shell_script(script: Path, root: Path, dependencies: dict[str, str]) -> ScriptFacts:
    """The Python scripts that it names show which image it needs."""
    text = (read_bytes(script) or b"").decode(errors="replace")
    if "\r\n" in text:
        raise refusal(f"{script.name} has Windows line endings, which break a shell.", "Save it with LF line endings.")
    names = re.findall(r"[\w-][\w./-]*\.py\b", re.sub(r"/opt/ml/code/|\$\w+", "", text))
    programs = (read_program(folder / name, root, dependencies) for folder in {root, script.parent} for name in names)
    return ScriptFacts(libraries=frozenset(library for program in programs for library in program.libraries))


def _find_handlers(root: Path, script: Path) -> str | None:
    candidates = [path for path in (root / "inference.py", script.with_name("inference.py")) if is_shipped(root, path)]
    found = (path for path in [*candidates, script] if has_handlers(path, is_script=path == script))
    return next((path.relative_to(root).as_posix() for path in found), None)


def _xla_is_single(python: str) -> bool:
    """Whether the interpreter has a torch-xla that lacks AWS's spawners, and so can run only one process."""
    try:
        folders = subprocess.run([python, "-c", _FIND_XLA], capture_output=True, text=True).stdout.splitlines()
    except OSError:
        return False
    return bool(folders) and not xla_spawners([Path(folder) for folder in folders])


def _find_python(spec: JobSpec) -> str:
    found = shutil.which(os.path.expanduser(spec.python)) if spec.python else sys.executable
    if not found:
        raise refusal(f"the interpreter {spec.python} is not there{spec._where('python')}.", "Give a Python's path.")
    return os.path.abspath(found)


def _check_output_dir(spec: JobSpec) -> str | None:
    if not spec.output_dir:
        return None
    if "://" in spec.output_dir:
        raise refusal(f"output_dir is {spec.output_dir}, not a local folder.", "For a place in S3, set output_path.")
    path = local_path(spec.output_dir)
    existing = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise refusal(f"the model cannot be put in {path}: {existing} is no folder to write in.", "Choose another.")
    return str(path)


def _nearest(path: Path) -> str:
    try:
        neighbours = [name for name in os.listdir(path.parent) if name != path.name]
    except OSError:
        neighbours = []
    return suggestion(path.name, neighbours[:5000], "Check the path.")


def _sample_text() -> Path:
    """A file with the prose of Python's own language reference, which every Python has, one paragraph a line."""
    from pydoc_data.topics import topics

    blocks = (block for topic in topics.values() for block in re.split(r"\n\s*\n", topic))
    prose = (" ".join(block.split()) for block in blocks if block[:1].isalpha() and "::=" not in block)
    # Topics overlap, and a repeated paragraph would leak into the held-out share.
    text = "".join(f"{paragraph}\n" for paragraph in dict.fromkeys(prose) if len(paragraph) > 80)
    path = home() / "sample" / "python-reference.txt"
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        write_atomically(path, text)
    return path
