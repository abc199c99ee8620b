"""What AWS's training toolkit gives a job, for hosts outside SageMaker: its folders, config files and variables."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping

from .script_call import as_variable

_GROUP = "homogeneousCluster"
_FRAMEWORK_MODULE = "sagemaker_pytorch_container.training:main"
# What another job, or another launcher around this process, may have left in the environment.
_NOT_INHERITED = ("SM_", "OMPI_COMM_", "TORCHELASTIC_", "XRT_", "MASTER_", "LOCAL_", "RANK", "WORLD_SIZE")
_INHERITED = ("SM_LAUNCH_HOME", "SM_LAUNCH_CACHE_DIR", "SM_LAUNCH_TEST_", "SM_LAUNCH_MARK_")


@dataclass(frozen=True)
class Toolkit:
    job_name: str
    entry_point: str
    hyperparameters: Mapping[str, object]
    host: str
    hosts: tuple[str, ...]
    # The host's own folder, in place of /opt/ml.
    root: Path
    code: Path
    channels: dict[str, Path]
    gpus: int
    interface: str
    # Further entries for resourceconfig.json.
    resources: dict[str, object] = field(default_factory=dict)

    def build(self) -> None:
        for folder in ("input/config", "model", "output/data", "output/intermediate"):
            (self.root / folder).mkdir(parents=True)
        hyperparameters = {
            **self.hyperparameters,
            "sagemaker_program": self.entry_point,
            "sagemaker_submit_directory": str(self.code),
            "sagemaker_job_name": self.job_name,
            "sagemaker_container_log_level": 20,
        }
        configs = {
            "hyperparameters": {key: json.dumps(value) for key, value in hyperparameters.items()},
            "resourceconfig": self._resource_config(),
            "inputdataconfig": self._input_data_config(),
        }
        for name, config in configs.items():
            (self.root / "input" / "config" / f"{name}.json").write_text(json.dumps(config))

    def arguments(self) -> list[str]:
        pairs = sorted(self._options().items())
        return [word for key, value in pairs for word in ("-" * min(2, len(key)) + key, str(value))]

    def environment(
        self, chosen: Mapping[str, str], workers_here: int, shell: Mapping[str, str] = os.environ
    ) -> dict[str, str]:
        """The toolkit's variables outrank those that the job has ``chosen``, which outrank the ``shell``'s."""
        inherited = {k: v for k, v in shell.items() if not k.startswith(_NOT_INHERITED) or k.startswith(_INHERITED)}
        environment = {"OMP_NUM_THREADS": str(max(1, _cores() // workers_here)), **inherited, **chosen}
        return {
            **environment,
            **{f"SM_{name.upper()}": as_variable(value) for name, value in self._variables().items()},
            "PYTHONPATH": os.pathsep.join(filter(None, [str(self.code), environment.get("PYTHONPATH")])),
            "SAGEMAKER_BASE_DIR": str(self.root),
            "TRAINING_JOB_NAME": self.job_name,
        }

    def _options(self) -> dict[str, object]:
        return {key: value for key, value in self.hyperparameters.items() if not key.startswith("sagemaker_")}

    def _resource_config(self) -> dict[str, Any]:
        # SageMaker sorts hosts as text.
        hosts = sorted(self.hosts)
        return {
            "current_host": self.host,
            "hosts": hosts,
            "current_instance_type": "local",
            "current_group_name": _GROUP,
            "instance_groups": [{"instance_group_name": _GROUP, "instance_type": "local", "hosts": hosts}],
            "network_interface_name": self.interface,
            **self.resources,
        }

    def _input_data_config(self) -> dict[str, object]:
        file_mode = {"TrainingInputMode": "File", "S3DistributionType": "FullyReplicated", "RecordWrapperType": "None"}
        return dict.fromkeys(self.channels, file_mode)

    def _variables(self) -> dict[str, object]:
        resources, options, output = self._resource_config(), self._options(), self.root / "output"
        sdk_keys = {key: value for key, value in self.hyperparameters.items() if key not in options}
        channels = {name: str(folder) for name, folder in self.channels.items()}
        facts = {
            "current_host": self.host,
            "current_instance_group": _GROUP,
            "current_instance_group_hosts": resources["hosts"],
            "current_instance_type": "local",
            "distribution_instance_groups": [],
            "framework_module": _FRAMEWORK_MODULE,
            "hosts": resources["hosts"],
            "input_config_dir": str(self.root / "input" / "config"),
            "input_data_config": self._input_data_config(),
            "input_dir": str(self.root / "input"),
            "instance_groups": [_GROUP],
            "instance_groups_dict": {_GROUP: resources["instance_groups"][0]},
            "is_hetero": False,
            "log_level": 20,
            "model_dir": str(self.root / "model"),
            "module_dir": str(self.code),
            "module_name": Path(self.entry_point).stem,
            "network_interface_name": self.interface,
            "num_cpus": _cores(),
            "num_gpus": self.gpus,
            "num_neurons": 0,
            "output_data_dir": str(output / "data"),
            "output_dir": str(output),
            "output_intermediate_dir": str(output / "intermediate"),
            "resource_config": resources,
            "user_entry_point": self.entry_point,
        }
        training_env = {
            **facts,
            "additional_framework_parameters": sdk_keys,
            "channel_input_dirs": channels,
            "distribution_hosts": [],
            "hyperparameters": options,
            "is_master": self.host == resources["hosts"][0],
            "is_modelparallel_enabled": None,
            "is_smddpmprun_installed": False,
            "is_smddprun_installed": False,
            "job_name": self.job_name,
            "master_hostname": resources["hosts"][0],
            "topology": [],
        }
        return {
            **facts,
            "channels": sorted(channels),
            "framework_params": sdk_keys,
            "hps": options,
            "training_env": training_env,
            "user_args": self.arguments(),
            **{f"channel_{name}": folder for name, folder in channels.items()},
            **{f"hp_{key}": value for key, value in options.items()},
        }


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
