"""Interpreters that stand in for AWS's images, built on first use and kept under .engines/.

``python -m tests.engines.environments`` builds them all ahead, for a core that would otherwise be idle.
"""

import contextlib
import fcntl
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import pytest

from sm_launch.entry_points.hf.releases import requirements
from tests.conftest import missing

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Environment:
    pins: tuple[str, ...]
    # None is an overlay: this Python, with the pins in front of this environment's packages, torch among them.
    python: str | None = None
    conda: tuple[str, ...] = ()


ENVIRONMENTS = {
    "transformers-4.21.1": Environment(("torch==1.11.0", "jinja2>=3.1", *requirements("1.11.0", None)), python="3.8"),
    "transformers-4.49.0": Environment(requirements("2.5.1", None)),
    "transformers-4.56.2": Environment(
        (*requirements("2.8.0", None), "datasets==4.1.0", "peft==0.17.0", "trl==0.23.0")
    ),
    "transformers-5.3.0": Environment((*requirements("2.9.0", None), "peft==0.18.1")),
    "serving": Environment(("transformers==4.51.3", "tokenizers==0.21.4", "huggingface_hub==0.36.2")),
    # Their requirements would bring audio libraries and another torch. Hugging Face's toolkit needs Transformers 4.
    "inference-toolkits": Environment(
        (
            *("--no-deps", "transformers==4.51.3", "tokenizers==0.21.4", "huggingface_hub==0.36.2"),
            *("sagemaker-inference==1.10.1", "sagemaker-pytorch-inference==2.0.25", "torchserve==0.12.0"),
            *("sagemaker-huggingface-inference-toolkit==2.6.0", "multi-model-server==1.1.11", "retrying==1.3.4"),
            "Pillow",
        )
    ),
    # v3's parts for serving and pipelines would bring MLflow and much more, and the rest needs only what v2 does.
    "sdk-v3": Environment(("--no-deps", "sagemaker==3.27.0", "sagemaker-core==2.27.0", "sagemaker-train==1.27.0")),
    "sdk-v3.15": Environment(("--no-deps", "sagemaker==3.15.0", "sagemaker-core==2.15.0", "sagemaker-train==1.15.0")),
    # The ledger runs Liger's Python over its own stand-in for Triton.
    "liger": Environment(("--no-deps", "liger-kernel==0.8.7")),
    "trackers": Environment(("mlflow-skinny==3.19.0", "wandb==0.32.0")),
    "toolkit-5.1.2": Environment(("sagemaker-training==5.1.2", "sagemaker-pytorch-training==3.0.0")),
    "toolkit-newest": Environment(("sagemaker-training>=5.1.4", "sagemaker-pytorch-training==3.0.0")),
    # torch-xla needs the torch that it was built for, and PyPI's build of that brings gigabytes of CUDA.
    "xla": Environment(("torch-xla==2.9.0", *requirements("2.8.0", None)), python="3.11", conda=("pytorch-cpu=2.9",)),
}


def python_for(name: str) -> Path:
    """The interpreter of one of ENVIRONMENTS. It can import `sm_launch.entry_points`, as a container can."""
    environment, folder = ENVIRONMENTS[name], ROOT / ".engines" / name
    stamp, recipe = folder / "built-from.txt", f"{environment}\n{sys.prefix}\n{ROOT}\n"
    folder.parent.mkdir(exist_ok=True)
    with open(folder.parent / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != recipe:
            shutil.rmtree(folder, ignore_errors=True)
            _build(environment, folder)
            stamp.write_text(recipe)
    return folder / "bin" / "python"


def _build(environment: Environment, folder: Path) -> None:
    python = folder / "bin" / "python"
    if environment.python is None:
        _run(sys.executable, "-m", "venv", "--without-pip", folder)
    elif not environment.conda and (base := _find_python(environment.python)):
        _run(base, "-m", "venv", folder)
    elif shutil.which("micromamba"):
        packages = [f"python={environment.python}", "pip", *environment.conda]
        _run("micromamba", "create", "-y", "-p", folder, "-c", "conda-forge", *packages)
    else:
        missing(f"micromamba is needed for {folder.name}, and is not on PATH")

    site = Path(_run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    if environment.python is None:
        (site / "outer.pth").write_text(sysconfig.get_path("purelib") + "\n")
    (site / "sm_launch").mkdir()
    (site / "sm_launch" / "__init__.py").touch()
    (site / "sm_launch" / "entry_points").symlink_to(ROOT / "entry_points")
    _run(python, "-m", "pip", "install", *environment.pins)


def _find_python(version: str) -> str | None:
    path = shutil.which(f"python{version}")
    # pyenv has a shim on PATH also for versions that are not active.
    works = path and subprocess.run([path, "-c", "import ensurepip"], capture_output=True).returncode == 0
    return path if works else None


def _run(*command: object) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode:
        missing(f"{' '.join(words)} failed:\n{done.stdout[-1000:]}{done.stderr[-2000:]}")
    return done.stdout


if __name__ == "__main__":
    for each in ENVIRONMENTS:
        # The test that needs it builds it again, and reports the failure.
        with contextlib.suppress(pytest.fail.Exception, pytest.skip.Exception):
            python_for(each)
