"""A rehearsed host: the ``/opt/ml`` tree, the variables and the command that SageMaker's container would have."""

import os
import re
import shutil
from pathlib import Path

from sm_launch.backends.local.environments import releases_of
from sm_launch.bundle.selection import data_files
from sm_launch.entry_points.hf.releases import release
from sm_launch.entry_points.host.toolkit_environment import Toolkit
from sm_launch.entry_points.shared.folders import OPT_ML, OPT_ML_PATTERN, OWN_ROOT_VARIABLE, TENSORBOARD_VARIABLE
from sm_launch.entry_points.shared.unpacking import unpack
from sm_launch.home import token_cache
from sm_launch.plan import Plan, Rehearsal, host_names
from sm_launch.redaction import from_shell

# SageMaker gives a job a copy of its data. Past this size, a rehearsal links to the originals.
MOST_COPIED_BYTES = 256 << 20
# What a job gets from the shell, since it describes this machine and is nothing that SageMaker's job would miss.
_OF_THIS_MACHINE = re.compile(
    r"""
    PATH | HOME | USER | LOGNAME | TERM | TZ | TMPDIR | LANG | LANGUAGE | LC_[A-Z]+ | XDG_[A-Z]+_(HOME|DIRS)
    | (LD|DYLD|DYLD_FALLBACK)_LIBRARY_PATH | LD_PRELOAD | CC | CXX | CPATH | LIBRARY_PATH | SDKROOT | CONDA_PREFIX
    | CUDA_(HOME|PATH|DEVICE_ORDER) | (OMP|MKL|OPENBLAS)_NUM_THREADS
    | PYTHON(HOME|USERBASE|NOUSERSITE|UNBUFFERED|DONTWRITEBYTECODE|PYCACHEPREFIX|UTF8|IOENCODING)
    | (?i:(http|https|all|no)_proxy) | SSL_CERT_(FILE|DIR) | (REQUESTS|CURL|AWS)_CA_BUNDLE | GIT_SSL_CAINFO
    | PIP_[A-Z_]+ | TORCH_(HOME|EXTENSIONS_DIR) | (TORCHINDUCTOR|TRITON)_CACHE_DIR
    | HF_(HOME|ENDPOINT|HUB_[A-Z_]+|XET_[A-Z_]+) | HUGGINGFACE_HUB_CACHE
    | (HF_DATASETS|HF_EVALUATE|TRANSFORMERS)_(CACHE|OFFLINE) | HF_UPDATE_DOWNLOAD_COUNTS
    # A profile stands in for the job's role.
    | AWS_(PROFILE|(DEFAULT_)?REGION|(CONFIG|SHARED_CREDENTIALS)_FILE|EC2_METADATA_DISABLED|ENDPOINT_URL[A-Z0-9_]*)
    | SM_LAUNCH_(HOME|CACHE_DIR|TEST_\w+|MARK_\w+)
    """,
    re.VERBOSE,
)


class Container:
    def __init__(self, plan: Plan, rehearsal: Rehearsal, run_folder: Path, index: int) -> None:
        self._plan, self._rehearsal, self._run_folder = plan, rehearsal, run_folder
        hosts = host_names(rehearsal.hosts)
        self.host = hosts[index]
        self.root = run_folder / "hosts" / self.host
        self.code = self.root / "code"
        share = len(rehearsal.gpus) // rehearsal.hosts
        self._gpus = rehearsal.gpus[index * share :][:share]
        self._toolkit = Toolkit(
            job_name=plan.name,
            entry_point=plan.entry_point,
            hyperparameters=plan.hyperparameters(),
            host=self.host,
            hosts=hosts,
            root=self.root,
            code=self.code,
            channels={name: self.root / "input" / "data" / name for name in plan.channels},
            gpus=len(self._gpus),
            interface="lo",
        )

    def build(self, bundle: Path, checkpoints: Path) -> None:
        self._toolkit.build()
        unpack(bundle, self.code)
        for name, folder in self._toolkit.channels.items():
            _fill(folder, data_files(Path(self._plan.channels[name])))
        # A copy that is cut short must not be merged back over the whole one.
        shutil.copytree(checkpoints, self.root / "arriving", symlinks=True)
        (self.root / "arriving").rename(self.root / "checkpoints")

    def command(self, python: str) -> list[str]:
        entry_point = self._plan.entry_point
        start = ["-m", entry_point.removesuffix(".py")] if (self.code / "setup.py").exists() else [entry_point]
        return [python, *start, *self._toolkit.arguments()]

    def install_environment(self) -> dict[str, str]:
        """pip's variables. AWS's toolkit installs before the launcher has fetched the secrets."""
        return {
            **_of_this_machine(),
            **{name: self._translated(value) for name, value in self._plan.environment.items()},
        }

    def environment(self, python: str, ports: tuple[int, int]) -> dict[str, str]:
        plan, rehearsal = self._plan, self._rehearsal
        chosen = {**plan.environment, **from_shell(plan.secrets)}
        # Python reads these, and may write there, before the launcher has its own /opt/ml.
        chosen.update({name: self._translated(value) for name, value in chosen.items() if name.startswith("PYTHON")})
        environment = self._toolkit.environment(chosen, rehearsal.hosts * rehearsal.workers, _of_this_machine())
        # The token that `hf auth login` has left in the home folder is not on SageMaker either.
        environment.setdefault("HF_TOKEN_PATH", str(self.root / "hub-token"))
        # Scripts that push to the hub run `git config --global`, which would replace the user's own name.
        environment.setdefault("GIT_CONFIG_GLOBAL", str(self.root / "gitconfig"))
        if (Path(python).parent.parent / "pyvenv.cfg").exists():
            # A script that starts `python` gets the job's.
            environment["PATH"] = os.pathsep.join([os.path.dirname(python), environment.get("PATH", os.defpath)])
        if plan.task:
            # Outside the host's folder, so that event files are live and outlast a lost host, as they do in S3.
            environment.setdefault(TENSORBOARD_VARIABLE, str(self._run_folder / "output" / "tensorboard"))
            environment.setdefault("SM_LAUNCH_CACHE_DIR", str(token_cache()))
        if "GPU_NUM_DEVICES" in plan.environment:
            environment["GPU_NUM_DEVICES"] = str(rehearsal.workers)
        if plan.launcher == "smtc" and not self._gpus:
            environment.setdefault("PJRT_DEVICE", "CPU")
        if plan.is_ungrouped and plan.launcher == "ddp" and not self._gpus:
            # For the workers that the script starts itself, which would otherwise each train alone.
            environment.setdefault("ACCELERATE_USE_CPU", "true")
        if plan.script.endswith(".sh") and not self._gpus and (plan.gpus or not plan.has_full_size):
            # Such a script gives this to torchrun as the number of workers.
            environment.update(SM_NUM_GPUS="1", SM_LAUNCH_WITHOUT_GPUS="1")
        if plan.zero is not None and not self._gpus:
            environment["DS_ACCELERATOR"] = "cpu"
        found = releases_of(python)
        torch = (found and found.torch) or ""
        if rehearsal.image and torch and release(rehearsal.image.torch) < (2, 6) <= release(torch):
            # The image's torch.load still reads any pickle by default.
            environment.setdefault("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
            environment.setdefault("PYTHONWARNINGS", "ignore:Environment variable TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
        return {
            **environment,
            "CUDA_VISIBLE_DEVICES": ",".join(self._gpus),
            "MASTER_PORT": str(ports[0]),
            "SM_LAUNCH_CONTROL_PORT": str(ports[1]),
            "SM_LAUNCH_PROCS": str(rehearsal.workers),
            "SM_DLC_TORCH_VERSION": torch,
            "SM_LAUNCH_REHEARSAL": "1",
            OWN_ROOT_VARIABLE: "1",
        }

    def _translated(self, value: str) -> str:
        return re.sub(OPT_ML_PATTERN, lambda _: str(self.root), value)


def _of_this_machine() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _OF_THIS_MACHINE.fullmatch(name)}


def _fill(folder: Path, files: dict[str, Path]) -> None:
    copy = sum(path.stat().st_size for path in files.values()) <= MOST_COPIED_BYTES
    folder.mkdir(parents=True)
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        # The job does not see the real /opt/ml, so a link cannot lead there.
        if copy or path.is_relative_to(OPT_ML):
            shutil.copyfile(path, folder / name)
        else:
            (folder / name).symlink_to(path)
