"""Keeping a DataLoader's workers alive while the job saves.

Slurm sends SIGTERM to every process of a job that it cancels or preempts. A worker that dies of it takes the training
process with it, before that has saved.
"""

from __future__ import annotations

import os
import signal
import sys
import threading

_HOOK = "_set_worker_signal_handlers"


def outlast_sigterm() -> None:
    """For workers that are forked from now on. torch calls the hook in each as it starts."""
    module = sys.modules.get("torch.utils.data._utils.signal_handling")
    set_handlers = getattr(module, _HOOK, None)
    if not set_handlers or set_handlers.__module__ == __name__:
        return

    def set_ours() -> None:
        set_handlers()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_obey, args=[os.getppid()], daemon=True).start()

    setattr(module, _HOOK, set_ours)


def _obey(parent: int) -> None:
    """The DataLoader ends its workers with the same signal."""
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        continue
    os._exit(0)
