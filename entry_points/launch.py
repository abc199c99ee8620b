"""What a launcher does when it is run. Each role imports only what it needs, since imports delay the first step."""

from __future__ import annotations

import sys
from pathlib import Path

from .shared.socket_messages import SLURM_FLAG, WORKER_FLAG


def main(kind: str, launcher: str, index: int | None = None) -> int:
    """Run the ``ddp`` or ``smtc`` launcher. ``index`` is the local rank, when an XLA spawner calls."""
    argv, xla = sys.argv[1:], kind == "smtc"
    if argv[:1] == [SLURM_FLAG]:
        from .startup.slurm_node import prepare_node

        argv = prepare_node(Path(launcher), argv[1:])
    elif WORKER_FLAG in argv:
        from .worker.supervised_worker import run_supervised

        script, *arguments = argv[argv.index(WORKER_FLAG) + 1 :]
        return run_supervised(Path(launcher).parent, script, arguments, index, xla)
    from .startup.supervised_host import run_host

    return run_host(launcher, argv, index, xla)
