"""How large the model in an archive is, and which request it takes, without loading it."""

import contextlib
import io
import json
import re
import tarfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from sm_launch.catalog.endpoint_sizes import Weights
from sm_launch.catalog.model_shapes import shape_of, stored_width
from sm_launch.entry_points.shared import saved_releases
from sm_launch.entry_points.shared.model_files import File
from sm_launch.entry_points.shared.tasks import TASKS
from sm_launch.plan import Plan
from sm_launch.planning.workload import planned_weights
from sm_launch.serving.endpoint_record import Takes

_FORMATS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx")
_NOT_WEIGHTS = re.compile(r"code/|(.*/)?(checkpoint-\d+/|optimizer)")
# The share of their size that trained weights keep under gzip, by the bytes of one.
_COMPRESSED = {2: 0.8, 4: 0.9}
_HEAD_BYTES = 1 << 20
_TAKES: dict[str, Takes] = {"MaskedLM": "mask", "CausalLM": "prompt", "LMHeadModel": "prompt", "Classification": "text"}


class SavedModel(NamedTuple):
    weights: Weights
    # What the default handlers would take, if that is known.
    takes: Takes | None
    # The release of Transformers that wrote its config.json.
    saved_by: str | None


def config_in(text: bytes) -> dict[str, object]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(config := json.loads(text), dict):
            return config
    return {}


def of_files(files: Iterable[File], config: Mapping[str, object], plan: Plan) -> SavedModel:
    saved = [file for file in files if not _NOT_WEIGHTS.match(file.name)]
    # The same weights may be there in two formats.
    size = max(sum(file.size for file in saved if file.name.endswith(ending)) for ending in _FORMATS)
    width = stored_width(config)
    return SavedModel(
        Weights(max(size // width, _stated(config, plan)), width),
        _takes(config, plan),
        saved_releases.in_config(config),
    )


def of_start(start: bytes, size: int, plan: Plan) -> tuple[SavedModel, bool]:
    """From the first bytes of an archive of ``size`` bytes, and whether they hold files of a Transformers model."""
    config: dict[str, object] = {}
    width = 0
    with contextlib.suppress(tarfile.TarError, zlib.error), tarfile.open(None, "r|gz", io.BytesIO(start)) as tar:
        for member in tar:
            name = str(PurePosixPath(member.name))
            is_wanted = name == "config.json" or re.fullmatch(r"(base_model/)?model.*\.safetensors", name)
            if is_wanted and member.isfile() and (content := tar.extractfile(member)):
                if name == "config.json":
                    config = config_in(content.read(_HEAD_BYTES))
                else:
                    width = 2 if re.search(rb'"dtype": ?"B?F16"', content.read(1 << 12)) else 4
    has_its_files, width = bool(config or width), width or stored_width(config)
    parameters = _stated(config, plan) or int(size / _COMPRESSED[width] / width)
    return SavedModel(Weights(parameters, width), _takes(config, plan), saved_releases.in_config(config)), has_its_files


def has_adapter(start: bytes) -> bool:
    """Whether an archive begins with an adapter, whose size says nothing of its model's."""
    with contextlib.suppress(zlib.error):
        return b"adapter_model." in zlib.decompressobj(zlib.MAX_WBITS + 16).decompress(start, 4 * len(start))
    return False


def _stated(config: Mapping[str, object], plan: Plan) -> int:
    """The parameters by the model's configuration, or by the job's if that has not been seen. 0 if it does not tell."""
    if "model_type" not in config:
        return planned_weights(plan).parameters
    shape, of_base = shape_of(config), config.get("sm_launch")
    if shape:
        return shape.parameters(_takes(config, plan) != "text")
    counted = of_base.get("parameters") if isinstance(of_base, dict) else None
    return counted if isinstance(counted, int) else 0


def _takes(config: Mapping[str, object], plan: Plan) -> Takes | None:
    if plan.task:
        task = TASKS[plan.task]
        return "mask" if task.masks else "prompt" if task.generates else "text"
    # Only the kinds with a known shape are known to read text. Others classify sound or images.
    classes = config.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes and shape_of(config) else ""
    return next((takes for ending, takes in _TAKES.items() if name.endswith(ending)), None)
