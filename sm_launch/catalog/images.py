"""AWS's training and inference images, and the choice among them. Tests hold these tables against the SDK's own."""

from dataclasses import dataclass
from typing import Literal

from sm_launch.entry_points.hf.releases import release
from sm_launch.entry_points.shared.instances import INSTANCES, Instance

Framework = Literal["huggingface", "pytorch"]
Scope = Literal["training", "inference"]
COMPILER_FAMILIES = ("p3", "p3dn", "g4dn", "p4d", "g5")
RETIRED_FAMILIES = ("p2", "p3", "p3dn")
# AWS patches a PyTorch image for a year, and this one until 2027-01-21.
OLDEST_PATCHED_TORCH = (2, 10)


@dataclass(frozen=True)
class Image:
    transformers: str | None
    torch: str
    python: str
    # Set for the Training Compiler's images: how they start their workers.
    xla_spawner: Literal["sm_dist", "pytorchxla"] | None = None

    @property
    def python_minor(self) -> int:
        """12 for ``py312``."""
        return int(self.python.removeprefix("py3"))

    @property
    def framework(self) -> Framework:
        return "huggingface" if self.transformers else "pytorch"

    def __str__(self) -> str:
        transformers = f"Transformers {self.transformers}, " if self.transformers else ""
        compiler = ", Training Compiler" if self.xla_spawner else ""
        return f"{transformers}torch {self.torch}, Python 3.{self.python_minor}{compiler}"


def _images(rows: str) -> tuple[Image, ...]:
    """Rows of ``transformers/torch/python[/spawner]``, with ``-`` for no Transformers, oldest first."""
    fields = (row.split("/") for row in rows.split())
    return tuple(Image(None if first == "-" else first, *rest) for first, *rest in fields)  # type: ignore[arg-type]


TRAINING_IMAGES = _images("""
    4.11.0/1.9.0/py38/sm_dist  4.17.0/1.10.2/py38/sm_dist  4.21.1/1.11.0/py38/pytorchxla
    -/1.12.0/py38/pytorchxla  -/1.13.1/py39/pytorchxla
    4.11.0/1.9.0/py38  4.17.0/1.10.2/py38  4.26.0/1.13.1/py39  4.28.1/2.0.0/py310  4.36.0/2.1.0/py310
    4.46.1/2.3.0/py311  4.48.0/2.3.0/py311  4.49.0/2.5.1/py311  4.55.0/2.7.1/py312  4.56.2/2.8.0/py312
    5.3.0/2.9.0/py312
    -/1.9.1/py38  -/1.10.2/py38  -/1.11.0/py38  -/1.12.1/py38  -/1.13.1/py39  -/2.0.0/py310  -/2.0.1/py310
    -/2.1.0/py310  -/2.2.0/py310  -/2.3.0/py311  -/2.4.0/py311  -/2.5.1/py311  -/2.6.0/py312  -/2.7.1/py312
    -/2.8.0/py312  -/2.9.0/py312  -/2.10.0/py313  -/2.11.0/py312  -/2.12.1/py312  -/2.13.0/py312
""")
INFERENCE_IMAGES = _images("""
    4.11.0/1.9.0/py38  4.17.0/1.10.2/py38  4.26.0/1.13.1/py39  4.28.1/2.0.0/py310  4.37.0/2.1.0/py310
    4.48.0/2.3.0/py311  4.49.0/2.6.0/py312  4.51.3/2.6.0/py312  5.5.3/2.6.0/py312
    -/1.9.1/py38  -/1.10.2/py38  -/1.11.0/py38  -/1.12.0/py38  -/1.12.1/py38  -/1.13.1/py39  -/2.0.0/py310
    -/2.0.1/py310  -/2.1.0/py310  -/2.2.0/py310  -/2.3.0/py311  -/2.4.0/py311  -/2.5.1/py311  -/2.6.0/py312
""")
# The images that v2 of the SDK does not know, by their Transformers or else torch: a name for GPUs, and one for CPUs.
_NAMES = {
    "5.5.3": (
        "huggingface-pytorch-inference:2.6.0-transformers5.5.3-gpu-py312-cu124-ubuntu22.04",
        "huggingface-pytorch-inference:2.6.0-transformers5.5.3-cpu-py312-ubuntu22.04",
    ),
    "5.3.0": ("huggingface-pytorch-training:2.9.0-transformers5.3.0-gpu-py312-cu130-ubuntu22.04",),
    "2.9.0": ("pytorch-training:2.9.0-gpu-py312", "pytorch-training:2.9.0-cpu-py312"),
    "2.10.0": ("pytorch-training:2.10.0-gpu-py313", "pytorch-training:2.10.0-cpu-py313"),
    "2.11.0": ("pytorch:2.11.0-cu130-amzn2023-sagemaker", "pytorch:2.11.0-cpu-amzn2023-sagemaker"),
    "2.12.1": ("pytorch:2.12.1-cu130-amzn2023-sagemaker", "pytorch:2.12.1-cpu-amzn2023-sagemaker"),
    "2.13.0": ("pytorch:2.13.0-cu133-amzn2023-sagemaker", "pytorch:2.13.0-cpu-amzn2023-sagemaker"),
}


def name_outside_sdk(image: Image, instance: str) -> str | None:
    """The repository and tag of an image that the SDK's tables lack."""
    names = _NAMES.get(image.transformers or image.torch)
    if not names:
        return None
    return names[0] if instance_named(instance).gpus else names[-1]


def instance_named(name: str) -> Instance:
    """For a type that the table lacks, only whether it has GPUs is inferred. The launcher counts them."""
    full = "ml." + name.strip().lower().removeprefix("ml.")
    return INSTANCES.get(full) or Instance(full, gpus=int(full.startswith(("ml.p", "ml.g"))))


def has_kernels(image: Image, instance: Instance) -> bool:
    """Whether the image's torch is known to be built for the instance's GPU."""
    if instance.gpu is None:
        return image.framework == "pytorch"
    torch, capability = release(image.torch), instance.gpu.capability
    if capability < (7, 0):
        return torch < (2,)
    if capability == (7, 0):
        # 2.5.1 is the last image whose build names the V100.
        return torch <= (2, 5, 1)
    if capability >= (10, 0):
        return torch >= (2, 7)
    return capability < (9, 0) or torch >= (2,)


def has_smddp(image: Image, instance: Instance) -> bool:
    """The SDK refuses the library after torch 2.2.0, and its rewrite for torch 2.0.1 is made for the A100."""
    newest = (2, 2, 0) if instance.gpu and instance.gpu.capability >= (8, 0) else (2, 0, 0)
    return release(image.torch) <= newest


def serving_image(framework: Framework, trained_with: str | None) -> Image:
    """The oldest inference image that is as new as the training version (Transformers' or torch's), or the newest.

    An image's toolkit is written for one major version of Transformers, so the choice stays within the model's.
    """
    images = [image for image in INFERENCE_IMAGES if image.framework == framework]
    if framework == "huggingface" and trained_with:
        major = release(trained_with)[0]
        images = [i for i in images if i.transformers and release(i.transformers)[0] == major] or images
    new_enough = [i for i in images if trained_with and release(i.transformers or i.torch) >= release(trained_with)]
    return new_enough[0] if new_enough else images[-1]


def endpoint_image(framework: Framework, trained_with: str | None, is_trainer: bool) -> Image:
    """The image for a job's endpoint. ``trained_with`` is None for a custom image."""
    if is_trainer:
        # A model too old to be pinned needs 4.51.3 for the trainer's handlers.
        # Transformers 5 reads the models of every release.
        known = trained_with if framework == "huggingface" else None
        framework, trained_with = "huggingface", known and max(known, "4.51.3", key=release)
    return serving_image(framework, trained_with)
