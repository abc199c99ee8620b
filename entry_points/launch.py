"""What a launcher does when it is run. Each role imports only what it needs, since imports delay the first step."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from .shared.folders import OWN_ROOT_VARIABLE
from .shared.socket_messages import SLURM_FLAG, WORKER_FLAG


def main(kind: str, launcher: str, index: int | None = None) -> int:
    """Run the ``ddp`` or ``smtc`` launcher. ``index`` is the local rank, when an XLA spawner calls."""
    argv, xla = sys.argv[1:], kind == "smtc"
    if on_slurm := argv[:1] == [SLURM_FLAG]:
        from .startup.slurm_node import prepare_node

        argv = prepare_node(Path(launcher), argv[1:])
    elif WORKER_FLAG in argv:
        from .worker.supervised_worker import run_supervised

        script, *arguments = argv[argv.index(WORKER_FLAG) + 1 :]
        if script.endswith(".sh"):
            from .host.shell_script import run_shell_script

            return run_supervised(Path(launcher).parent, script, arguments, index, xla, run_shell_script)
        return run_supervised(Path(launcher).parent, script, arguments, index, xla)
    from .startup.supervised_host import run_host

    if on_slurm or os.environ.pop(OWN_ROOT_VARIABLE, ""):
        from .startup import opt_ml

        launcher = opt_ml.provide(Path(launcher), is_rehearsal=not on_slurm)
    return run_host(launcher, argv, index, xla)
