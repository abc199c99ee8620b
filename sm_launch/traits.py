"""How backends differ, for the code that plans, checks and reports jobs. That code never asks for a backend's name.

A backend is a folder of ``backends/``. Its ``__init__.py`` has its ``TRAITS`` and its planning step ``place``, and its
``<name>_backend.py`` has the verbs of ``backends.Backend``. Nothing else lists the backends.
"""

import importlib
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

BACKENDS = tuple(sorted(path.parent.name for path in Path(__file__).parent.glob("backends/*/*_backend.py")))
# A job that names no backend is submitted if it has an instance and a role, and is otherwise rehearsed.
SUBMITTED_TO, REHEARSED_ON = "sagemaker", "local"


@dataclass(frozen=True)
class Traits:
    # As in "Submitting to Slurm."
    title: str
    # The job is scaled down, and runs in a process of this machine.
    is_rehearsal: bool = False
    is_billed: bool = False
    # Data is uploaded, and checkpoints and results are in S3.
    keeps_files_in_s3: bool = False
    # The job reads its secrets from Secrets Manager. Otherwise they come from the shell that starts it.
    fetches_secrets: bool = False
    # The hosts see the user's own folders, and one another's checkpoints.
    shares_disk: bool = False
    # The job is made for SageMaker's containers: `instance` chooses AWS's image, and its folders are under /opt/ml.
    has_sagemaker_containers: bool = True
    # The hosts are named <host_stem>-1, <host_stem>-2 and so on.
    host_stem: str = "algo"
    # For messages: where others can read a job's arguments, what starts a job again, and how to prevent that.
    arguments_shown_in: str = "SageMaker's console"
    restart_cause: str = "a spot interruption"
    restart_remedy: str = "drop --spot"


def backend_package(name: str) -> ModuleType:
    return importlib.import_module(f"sm_launch.backends.{name}")


def traits_of(backend: str) -> Traits:
    traits: Traits = backend_package(backend).TRAITS
    return traits
