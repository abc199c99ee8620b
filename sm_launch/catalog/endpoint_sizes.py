"""The instance, precision and time-outs with which an endpoint can load a model of a given size."""

import math
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from sm_launch.catalog.images import Image, instance_named
from sm_launch.entry_points.default_handlers.placement import DEVICE_MAP, DTYPE
from sm_launch.entry_points.hf.releases import release
from sm_launch.entry_points.shared.instances import INSTANCES, Instance
from sm_launch.errors import refusal

# How the handlers load a model: as the endpoint's variables say, in fp32 on one device, or in a way of the user's own.
Loading = Literal["as told", "float32", "unknown"]

_GB = 1 << 30
# Each list is in the order of its prices.
_CPU_CHOICES = ("ml.m5.xlarge", "ml.m5.2xlarge")
_GPU_CHOICES = (
    *("ml.g4dn.xlarge", "ml.g5.xlarge", "ml.g5.2xlarge", "ml.g6e.2xlarge", "ml.g5.12xlarge", "ml.g6e.12xlarge"),
    *("ml.p4d.24xlarge", "ml.p4de.24xlarge", "ml.p5en.48xlarge"),
)
# Activations and the cache of keys and values take about this much more than the weights.
_WORKING_ROOM = 1.15
# CUDA's context takes the first on each GPU, and the system and the model server take the second.
_GPU_RESERVE, _HOST_RESERVE = 2 * _GB, 4 * _GB
# Below this, SageMaker's own volume and the model server's own patience are enough.
_SMALL_BYTES = 2 * _GB
# These are slow rates, in bytes a second, since a time-out that is too long costs nothing.
_UNPACKING_RATE, _LOADING_RATE = 20e6, 50e6
_LEAST_SECONDS, _MOST_SECONDS, _MOST_VOLUME_GB = 600, 3600, 512


class Weights(NamedTuple):
    """The default stands for a model whose size is not known."""

    parameters: int = 0
    # The bytes of one parameter, as it is saved.
    width: int = 4

    @property
    def size(self) -> int:
        return self.parameters * self.width


@dataclass(frozen=True)
class EndpointSize:
    instance: str
    # None leaves the precision to the handlers.
    dtype: str | None
    spans_gpus: bool
    # None leaves it to the model server, which loads a copy for each GPU, or else for each core.
    workers: int | None
    download_seconds: int
    startup_seconds: int
    volume_gb: int | None
    ami: str | None
    is_slow_to_load: bool

    @property
    def environment(self) -> dict[str, str]:
        variables = {
            DTYPE: self.dtype,
            DEVICE_MAP: "auto" if self.spans_gpus and self.dtype else None,
            "SAGEMAKER_MODEL_SERVER_WORKERS": self.workers,
            # TorchServe gives a worker no longer to load than to answer.
            "SAGEMAKER_MODEL_SERVER_TIMEOUT": self.startup_seconds if self.is_slow_to_load else None,
        }
        return {name: str(value) for name, value in variables.items() if value}


class _Fit(NamedTuple):
    dtype: str | None
    spans_gpus: bool = False
    workers: int | None = None


def endpoint_size(
    weights: Weights, loading: Loading, image: Image, had_gpus: bool, instance: str | None = None
) -> EndpointSize:
    """On ``instance``, or else on the cheapest type that holds the model. Raises ``JobError`` if it cannot be held."""
    if loading == "as told" and image.transformers and release(image.transformers) < (4, 48):
        # The pipelines of earlier images take no precision, or fail on bfloat16.
        loading = "float32"
    choices = map(instance_named, _GPU_CHOICES if had_gpus else (*_CPU_CHOICES, *_GPU_CHOICES))
    fits = ((each, _fit(weights, loading, each)) for each in choices)
    # A model that was trained in bfloat16 can overflow in float16, so that is only for a type that the user names.
    best = next((each for each, fit in fits if fit and fit.dtype != "float16"), None)
    hardware = instance_named(instance) if instance else best
    fit = _fit(weights, loading, hardware) if hardware else None
    if instance and hardware and not fit and loading == "unknown":
        # The user's handlers may quantise the model, to as little as four bits.
        smallest = _fit(Weights(weights.parameters // 2, 1), loading, hardware)
        fit = smallest and smallest._replace(workers=1)
    if not (hardware and fit):
        fix = (
            f"Use --instance {best.name}." if best else "Name a larger type with --instance, or train a smaller model."
        )
        if loading == "float32":
            fix += " Its handlers or its image are too old to load it other than in fp32 on one device."
        holder = f"{hardware.name} cannot" if hardware else "none of the usual instance types can"
        raise refusal(f"{holder} hold a model of {weights.parameters / 1e9:.1f} billion parameters.", fix)
    is_large = weights.size > _SMALL_BYTES
    has_volume = hardware.name in INSTANCES and not hardware.nvme_gb
    # The archive and what it holds are on the volume together.
    volume = min(math.ceil(2 * weights.size / _GB) + 8, _MOST_VOLUME_GB) if is_large and has_volume else None
    download, startup = (_seconds(weights.size / rate) for rate in (_UNPACKING_RATE, _LOADING_RATE))
    return EndpointSize(hardware.name, *fit, download, startup, volume, _ami(image, hardware), is_large)


def _fit(weights: Weights, loading: Loading, hardware: Instance) -> _Fit | None:
    """The most exact way in which the instance holds the model, on one device if it can be."""
    full = _Fit("float32" if loading == "as told" else None)
    size = _WORKING_ROOM * weights.parameters * (weights.width if loading == "unknown" else 4)
    if not hardware.gpus:
        cores, memory = _cores_and_memory(hardware)
        copies = int((memory - min(_HOST_RESERVE, memory / 4)) / max(size, 1))
        return full._replace(workers=copies if copies < cores else None) if copies else None
    if not (hardware.gpu and hardware.host_memory_gb):
        return full  # Nothing is known of this type's memory.
    gpu, host = hardware.gpu_memory_gb * _GB - _GPU_RESERVE, hardware.host_memory_gb * _GB - _HOST_RESERVE
    # A model for one GPU passes through the host's memory on its way there.
    room = min(gpu, host / hardware.gpus)
    if size <= room:
        return full
    if loading == "as told":
        full, size = _Fit("bfloat16" if hardware.gpu.capability >= (8, 0) else "float16"), size / 2
        if size <= room:
            return full
    if loading != "float32" and hardware.gpus > 1 and size <= gpu * hardware.gpus:
        return full._replace(spans_gpus=True, workers=1)
    return None


def _cores_and_memory(hardware: Instance) -> tuple[int, int]:
    """A CPU type's size gives its cores, and its family's letter the memory of each."""
    size = hardware.name.rpartition(".")[2]
    multiple = re.fullmatch(r"(\d*)xlarge", size)
    cores = 4 * int(multiple[1] or 1) if multiple else {"medium": 1}.get(size, 2)
    return cores, cores * {"c": 2, "r": 8}.get(hardware.family[:1], 4) * _GB


def _seconds(needed: float) -> int:
    return min(_LEAST_SECONDS + 60 * round(needed / 60), _MOST_SECONDS)


def _ami(image: Image, hardware: Instance) -> str | None:
    """The images from torch 2.3 on have CUDA 12, which the default driver of g4dn, g5 and p4d is too old for.

    This one has the driver of CUDA 12.4. GPUs after Hopper come with a newer one.
    """
    if hardware.gpu and (7, 5) <= hardware.gpu.capability < (10, 0) and release(image.torch) >= (2, 3):
        return "al2-ami-sagemaker-inference-gpu-3-1"
    return None
