"""The job on a Slurm cluster, submitted from a machine that shares ``$SM_LAUNCH_HOME`` and the data with its nodes."""

from sm_launch.backends.slurm.sbatch_options import place as place
from sm_launch.traits import Traits

TRAITS = Traits(
    "Slurm",
    shares_disk=True,
    has_sagemaker_containers=False,
    host_stem="node",
    arguments_shown_in="each node's list of processes",
    restart_cause="a requeue",
    restart_remedy="add --set slurm.no-requeue=true",
)
