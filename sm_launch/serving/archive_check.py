"""Whether an endpoint could load a model archive, told from its listing and its handlers' syntax tree."""

import ast
import contextlib
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from sm_launch.catalog.endpoint_sizes import Loading
from sm_launch.catalog.images import Framework
from sm_launch.entry_points.manifest import OURS
from sm_launch.entry_points.shared import model_files, unpacking
from sm_launch.entry_points.shared.model_files import ADAPTER, ADAPTER_BASE
from sm_launch.errors import JobError, refusal
from sm_launch.plan import Plan
from sm_launch.runs.records import Record
from sm_launch.serving import saved_model
from sm_launch.serving.handler_worker import STEPS
from sm_launch.serving.saved_model import SavedModel

_HANDLERS = "code/inference.py"
# How the two files begin that sm-launch may put at _HANDLERS.
_DEFAULTS, _FORWARDER = b'"""The default handlers of an endpoint', b'"""Written by sm-launch'
# The default handlers of release 43fb70c lack this file.
_PLACEMENT = "default_handlers/placement.py"
_MOST_SOURCE_BYTES = 1 << 20
MODELS = ("config.json", ADAPTER, "model.pt")
_REPACK = "Pack the model's files and code/ at its top: tar -czf model.tar.gz -C FOLDER ."
_ADD_HANDLERS = "Put an inference.py with model_fn beside the training script, and train again."


@dataclass(frozen=True)
class Contents:
    # The file from which the toolkit imports the handlers: the value of SAGEMAKER_PROGRAM.
    program: str
    # This framework's toolkit serves the archive, and supplies the handlers that it lacks.
    framework: Framework
    # A folder in code/ that has to be on the path too: older archives have the checkpoint helper only there.
    extra_path: str | None
    model: SavedModel
    loading: Loading


@contextlib.contextmanager
def reading(archive: Path) -> Iterator[None]:
    try:
        yield
    except tarfile.TarError as error:
        fix = "Remove what the model does not need." if isinstance(error, unpacking.TooLarge) else _REPACK
        raise refusal(f"{archive} is not an archive that can be served: {error}.", fix) from None


def check(archive: Path, plan: Plan) -> Contents:
    """Raises ``JobError`` for an archive that could not serve."""
    with open(archive, "rb") as file:
        start = file.read(2)
    if start != b"\x1f\x8b":
        raise refusal(f"{archive} is {'not a gzip-compressed tar archive' if start else 'empty'}.", _REPACK)
    files, sources, saved = set(), {}, []
    with reading(archive), unpacking.opened(archive) as tar:
        for path, member in unpacking.entries(tar):
            if not member.isdir():
                files.add(str(path))
            wanted = str(path) in (_HANDLERS, f"code/{plan.handlers}", "config.json", ADAPTER_BASE)
            if wanted and member.size <= _MOST_SOURCE_BYTES and member.isfile() and (source := tar.extractfile(member)):
                sources[str(path)] = source.read()
            elif not member.isdir():
                saved.append(model_files.in_archive(tar, str(path), member))
    config = saved_model.config_in(sources.get("config.json") or sources.get(ADAPTER_BASE, b""))
    if "config.json" in sources:
        saved.append(model_files.File("config.json", len(sources["config.json"]), wants_weights="model_type" in config))
    if not files:
        raise refusal(f"{archive} is empty.", "Save the model in the folder $SM_MODEL_DIR, and train again.")
    if fault := model_files.fault(saved, is_finished=True):
        fix = "`sm-launch status` says how the run ended. Mend that, and resume it or train again."
        raise refusal(f"{archive} holds no whole model: {fault}.", fix)
    if _HANDLERS not in files:
        raise _too_deep(archive, files, _HANDLERS, _REPACK) or refusal(
            f"{archive} has no handler: {_HANDLERS} is missing.", _ADD_HANDLERS
        )
    are_ours = sources.get(_HANDLERS, b"").startswith(_DEFAULTS)
    if are_ours or not _has_model_fn(archive, files, sources, plan):
        _check_default_model(archive, files, are_ours)
    is_transformers = "config.json" in files or ADAPTER in files
    framework = plan.image.framework if plan.image else "huggingface" if is_transformers else "pytorch"
    is_old = f"code/{OURS}/sm_launch/__init__.py" in files and "code/sm_launch/__init__.py" not in files
    loading: Loading = "unknown"
    if are_ours and is_transformers:
        loading = "as told" if f"code/{_PLACEMENT}" in files else "float32"
    return Contents(
        program=plan.entry_point if f"code/{plan.entry_point}" in files else "inference.py",
        # Our handlers need Transformers for such a model, which PyTorch's images lack.
        framework="huggingface" if are_ours and is_transformers else framework,
        extra_path=OURS if is_old else None,
        model=saved_model.of_files(saved, config, plan),
        loading=loading,
    )


def presume(record: Record, start: bytes = b"", size: int = 0) -> Contents:
    """For an archive of ``size`` bytes in S3: what follows from the job, and from the archive's first bytes."""
    plan = record.plan
    model, has_its_files = saved_model.of_start(start, size, plan)
    framework = plan.image.framework if plan.image else "pytorch"
    if plan.handlers or not (plan.task or has_its_files or framework == "huggingface"):
        return Contents(plan.entry_point, framework, None, model, "unknown")
    if not plan.task:
        # The script may have saved handlers of its own, which take other requests.
        model = model._replace(takes=None)
    # The launcher copies the handlers from the job's bundle.
    loading: Loading = "as told" if record.jobs.is_shared else "float32"
    with contextlib.suppress(OSError, tarfile.TarError), unpacking.opened(record.bundle) as tar:
        if any(name.endswith(_PLACEMENT) for name in tar.getnames()):
            loading = "as told"
    return Contents(plan.entry_point, "huggingface", None, model, loading)


def _too_deep(archive: Path, files: set[str], wanted: str, fix: str) -> JobError | None:
    found = [name for name in files if name.endswith(f"/{wanted}") and not name.startswith("code/")]
    if not found:
        return None
    folder = PurePosixPath(min(found, key=lambda name: (name.count("/"), name)).removesuffix(wanted))
    depth = "one folder" if len(folder.parts) == 1 else f"{len(folder.parts)} folders"
    return refusal(f"{archive} is nested {depth} too deep: {wanted} is in {folder}/, and not at its top.", fix)


def _check_default_model(archive: Path, files: set[str], are_ours: bool) -> None:
    """Without a ``model_fn`` of the user's, only a Transformers model or a TorchScript one can be loaded."""
    saved = {name for name in files if not name.startswith("code/")}
    if not saved:
        raise refusal(f"{archive} is empty but for code/.", "Save the model in $SM_MODEL_DIR, and train again.")
    if "model.pt" in saved or (not are_ours and any(name.endswith((".pt", ".pth")) for name in saved)):
        return
    if "config.json" in saved or (ADAPTER in saved and "code/default_handlers/adapted_model.py" in files and are_ours):
        if all(name.endswith((".json", ".txt", ".md", ".jinja")) for name in saved if "/" not in name):
            fix = "Save the model with save_pretrained($SM_MODEL_DIR), and train again."
            raise refusal(f"{archive} has a config.json, and no weights beside it.", fix)
        return
    for name in MODELS:
        if error := _too_deep(archive, saved, name, "Save the model in $SM_MODEL_DIR itself, and train again."):
            raise error
    raise refusal(
        f"{archive} has no handler for its model: there is no model_fn of yours, and neither a Transformers model "
        "(config.json) nor a TorchScript model.pt.",
        _ADD_HANDLERS,
    )


def _has_model_fn(archive: Path, files: set[str], sources: dict[str, bytes], plan: Plan) -> bool:
    """Where the source does not tell, the handlers are taken to have one."""
    name = _HANDLERS
    if plan.handlers and sources.get(name, b"").startswith(_FORWARDER):
        name = f"code/{plan.handlers}"
        if name not in files:
            raise refusal(f"{archive} has no handler: {name} is missing.", "Train again.")
    try:
        tree = ast.parse(sources[name])
    except SyntaxError as error:
        message = f"{name} in {archive} has a syntax error on line {error.lineno}: {error.msg}."
        raise refusal(message, "Mend it, and train again.") from None
    except (KeyError, ValueError, RecursionError, MemoryError):
        return True
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    if "transform_fn" in defined and (steps := defined.intersection(STEPS)):
        message = f"{name} in {archive} has both transform_fn and {min(steps)}, which endpoints refuse."
        raise refusal(message, "Keep one of them, and train again.")
    bound = {_bound(node) for node in ast.walk(tree)}
    if bound & {"model_fn", "*", "__getattr__", "globals", "setattr", "exec"}:
        return True
    if not bound & {"transform_fn", *STEPS}:
        raise refusal(f"{archive} has no handler: {name} does not define model_fn.", _ADD_HANDLERS)
    return False


def _bound(node: ast.AST) -> str | None:
    if isinstance(node, ast.alias):
        return node.asname or node.name
    return node.name if isinstance(node, ast.FunctionDef | ast.ClassDef) else getattr(node, "id", None)
