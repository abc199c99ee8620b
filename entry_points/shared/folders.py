"""Where SageMaker's folders are on this host. Each is looked up when called, since the variables change."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

TENSORBOARD_VARIABLE = "SM_LAUNCH_TENSORBOARD_DIR"
# This lies among the checkpoints, with each job's time used and reason for stopping, and the ids of trackers' runs.
JOB_NOTES = "sm-launch-jobs"
OPT_ML = "/opt/ml"
# It is not the end of another path, as in s3://bucket/opt/ml or $HOME/opt/ml, nor the start of /opt/mlflow.
OPT_ML_PATTERN = r"(?<![\w.~})])/opt/ml(?![\w-]|\.\w)"
# A rehearsal tells its launcher with this that /opt/ml has to mean the host's own folder.
OWN_ROOT_VARIABLE = "SM_LAUNCH_OWN_ROOT"
# This is set where a rehearsal's workers see the machine's real /opt/ml.
GUARD_VARIABLE = "SM_LAUNCH_GUARD_OPT_ML"


def _folder(variable: str, relative: str) -> Path | None:
    """The folder that ``variable`` names, or its usual place. None outside SageMaker."""
    if os.environ.get(variable):
        return Path(os.environ[variable])
    base = Path(os.environ.get("SAGEMAKER_BASE_DIR", OPT_ML))
    return base / relative if base.is_dir() else None


config = partial(_folder, "SM_INPUT_CONFIG_DIR", "input/config")
model = partial(_folder, "SM_MODEL_DIR", "model")
output = partial(_folder, "SM_OUTPUT_DIR", "output")
output_data = partial(_folder, "SM_OUTPUT_DATA_DIR", "output/data")
checkpoints = partial(_folder, "SM_LAUNCH_CHECKPOINT_DIR", "checkpoints")


def saved_models() -> Path | None:
    """The file in which a worker lists the folders that its script has saved a model in."""
    return folder / "saved-models" if (folder := output()) else None


def written() -> list[Path]:
    """The folders that a job writes to, where they exist."""
    return [folder for folder in (model(), checkpoints(), output_data()) if folder and folder.is_dir()]
