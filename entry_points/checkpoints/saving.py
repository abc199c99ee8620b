"""Checkpoints that survive any interruption, for users' scripts and for the built-in trainer."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Callable, Iterator

from ..shared import write_errors
from ..shared.cluster import SLURM_VARIABLE
from ..shared.socket_messages import BYTES_A_SECOND, tell_launcher
from . import provenance, seals
from .collectives import Ranks

# The ranks compare notes about this often, since doing so at every step would hold up a GPU.
_AGREE_SECONDS = 1.0
_MOST_STEPS_APART = 50

# The longest that a trainer goes without a checkpoint by default, on spot and otherwise.
SPOT_SECONDS, OTHER_SECONDS = 300, 1800


class Checkpoints:
    """Saves and finds ``checkpoint-<step>`` folders. Every rank makes one, and makes the same calls on it.

    Make it after ``init_process_group``. From then on SIGTERM does not end the process at once: it makes ``due`` true,
    and after the next save every rank calls ``on_stop``, which can save a model, and the process exits. The launcher
    sends that signal when the job is stopped, and in time before its limit.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        every_seconds: float | None = 300,
        keep: int | None = 2,
        on_stop: Callable[[], object] | None = None,
    ) -> None:
        self._folder = Path(folder or os.environ.get("SM_LAUNCH_CHECKPOINT_DIR") or "checkpoints")
        self._every, self._on_stop = every_seconds, on_stop
        # S3 may hear of a deletion before it has all of the newest checkpoint, so one more is always kept.
        self._keep = None if keep is None else max(2, keep)
        self._ranks = Ranks()
        # Slurm's nodes share the job's folder, so one rank does for all of them what one a host does elsewhere.
        jobs_folder = Path(os.environ.get("SM_LAUNCH_CHECKPOINT_DIR") or os.devnull)
        is_shared = SLURM_VARIABLE in os.environ and jobs_folder in (self._folder, *self._folder.parents)
        self._keeps_folder = not (self._ranks.rank if is_shared else self._ranks.local_rank)
        self._host = os.environ.get("SM_CURRENT_HOST") or socket.gethostname()
        self._good: set[int] = set()
        self._spared: int | None = None
        self._signalled = self._stopping = False
        self._saved = self._agreed = time.monotonic()
        self._steps_apart = self._steps_left = 1
        self._pid = os.getpid()
        # The launcher is told how far the job is, and how long a stop would take.
        self._step = self._last_step = 0
        self._told = self._longest_wait = 0.0
        self._has_agreed = False
        # A checkpoint's seconds and a host's bytes: those of the slowest save, and an estimate before the first.
        self._measured: tuple[float, int] | None = None
        # Taken now, since the files may change while the job runs.
        self._provenance = provenance.Provenance(provenance.own_channels()) if self._keeps_folder else None
        self._defer_sigterm()

    def latest(self) -> Path | None:
        """The newest checkpoint that every host can load, or None for a fresh start. Raises if the data has changed."""
        checkpoint = self._newest()
        if checkpoint:
            channels = self._provenance.channels if self._provenance else {}
            for _, problem in self._on_each_host(provenance.other_data, checkpoint, channels):
                if problem:
                    raise RuntimeError(problem)
            self._say(f"resuming from {checkpoint.name}")
        return checkpoint

    def due(self, step: int | None = None, last_step: int | None = None) -> bool:
        """Whether to save now, because the timer has run out or the job is being stopped. Call it once a step.

        Given the steps, the job says early on if its time limit will come before the last.
        """
        self._step, self._last_step = step or self._step, last_step or 0
        if time.monotonic() - self._told > _AGREE_SECONDS or (last_step and step == last_step):
            self._tell()
        self._steps_left -= 1
        if self._steps_left > 0:
            return False
        now = time.monotonic()
        late = self._every is not None and now - self._saved >= self._every
        notes = self._ranks.gather([self._signalled, late, now - self._agreed])
        self._stopping, late, seconds = (max(column) for column in zip(*notes))
        if self._ranks.size > 1:
            fitting = int(self._steps_apart * min(_AGREE_SECONDS, self._every or _AGREE_SECONDS) / max(seconds, 1e-6))
            self._steps_apart = max(1, min(fitting, 2 * self._steps_apart, _MOST_STEPS_APART))
        # The first wait has the script's start in it.
        self._longest_wait = max(self._longest_wait, seconds) if self._has_agreed else 0.0
        self._steps_left, self._agreed, self._has_agreed = self._steps_apart, now, True
        return bool(self._stopping or late)

    @contextlib.contextmanager
    def saving(self, step: int) -> Iterator[Path]:
        """Yields the folder to write into. The checkpoint counts once every rank has left the block without an error.

        A step that is saved already stays as it is: what is written for it a second time is thrown away.
        """
        if step in self._good:
            with tempfile.TemporaryDirectory() as scratch:
                yield Path(scratch)
        else:
            folder, began = self._path(step), time.monotonic()
            with write_errors.plain_errors(folder):
                self._begin(step)
                yield folder
                if self._provenance:
                    self._provenance.write(folder)
                self._complete(step, began)
        self._saved, self._step = time.monotonic(), step
        self._tell()
        if self._stopping:
            self._stop()

    def _begin(self, step: int) -> None:
        self._on_each_host(shutil.rmtree, self._path(step), True)
        self._on_each_host(seals.begin, self._path(step))

    def _stop(self) -> None:
        self._say(f"saved checkpoint-{self._step}, and stopping as asked")
        if self._on_stop:
            self._on_stop()
        self._exit()

    def _exit(self) -> None:
        # torch's spawner gives the other ranks only 30 s once one has ended like this.
        self._ranks.wait()
        raise SystemExit(128 + signal.SIGTERM)

    def _tell(self) -> None:
        self._told = time.monotonic()
        if self._ranks.rank == 0:
            seconds, size = self._measured or self._estimate()
            after = self._seconds_after(seconds)
            tell_launcher(
                step=self._step,
                last_step=self._last_step,
                saved_step=max(self._good, default=0),
                # Twice the time is allowed for the checkpoint, since disks vary.
                seconds_to_stop=self._longest_wait + 2 * seconds + size / BYTES_A_SECOND + after,
                seconds_to_finish=after,
                is_measured=self._measured is not None,
            )

    def _estimate(self) -> tuple[float, int]:
        """Between steps, a GPU holds little but the state that a checkpoint is made of."""
        cuda = sys.modules.get("torch.cuda")
        size = cuda.memory_allocated() if cuda and cuda.is_initialized() else 0
        return size / BYTES_A_SECOND, size

    def _seconds_after(self, checkpoint_seconds: float) -> float:
        """What a stop takes once the checkpoint is saved. A model is part of one, and so no slower to save."""
        return checkpoint_seconds

    def _newest(self) -> Path | None:
        steps = sorted({step for found in self._ranks.gather(self._steps()) for step in found}, reverse=True)
        uneven = None
        for step in steps:
            checked = self._on_each_host(seals.fault, self._path(step))
            faults = {host: fault for host, fault in checked if fault}
            if not faults:
                self._good.add(step)
                return self._path(step)
            if len(faults) < len(checked) or len(set(faults.values())) > 1:
                problem = "; ".join(f"on {host} {fault}" for host, fault in faults.items())
            else:
                problem = next(iter(faults.values()))
            self._say(f"warning: checkpoint-{step} cannot be used: {problem}")
            if len(faults) < len(checked):
                uneven = uneven or f"checkpoint-{step} is whole on some hosts, but {problem}"
        if uneven:
            raise RuntimeError(
                f"The hosts have no checkpoint in common: {uneven}. Copy it to every host, or remove it to start again."
            )
        if steps:
            self._say("warning: there is no whole checkpoint, so training starts from the beginning")
        return None

    def _complete(self, step: int, began: float) -> None:
        """This rank has left the block of ``saving``."""
        self._ranks.wait()
        listing = seals.list_files(self._path(step)) if self._keeps_folder else {}
        self._seal(step, listing, time.monotonic() - began)
        self._remove(self._outdated())

    def _seal(self, step: int, listing: seals.Listing, seconds: float) -> None:
        """Make the checkpoint count. Each rank gives the files that it has checksummed, and how long it has taken."""
        folder = self._path(step)
        hosts, listings, times = zip(*self._ranks.gather([self._host, listing, seconds]))
        if not any(each.keys() - {provenance.FILE} for each in listings):
            raise RuntimeError(f"No rank wrote anything into {folder}. Save the state inside the with block.")
        self._on_each_host(seals.write_seal, folder, listings)
        self._good.add(step)
        sizes = dict.fromkeys(hosts, 0)
        for host, each in zip(hosts, listings):
            sizes[host] += sum(prints[0][0] for prints in each.values())
        self._measured = max(self._measured or (0.0, 0), (max(times), max(sizes.values())))

    def _outdated(self) -> list[Path]:
        """What is older than the newest few that are known to be good. All hosts come to the same list."""
        if self._keep is None or len(self._good) < self._keep or not self._keeps_folder:
            return []
        oldest_kept = sorted(self._good)[-self._keep]
        older = (self._path(step) for step in self._steps() if step < oldest_kept and step != self._spared)
        return [folder for folder in older if (folder / seals.BEGUN).exists()]

    @staticmethod
    def _remove(folders: list[Path]) -> None:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)

    def _on_each_host(self, action: Callable[..., object], *arguments: object) -> list[tuple[str, Any]]:
        """Have one rank a host do something. Every rank waits for that, and gets each host's name and result."""
        rows = self._ranks.gather([self._host, action(*arguments)] if self._keeps_folder else None)
        return [(row[0], row[1]) for row in rows if row]

    def _steps(self) -> list[int]:
        matches = (re.fullmatch(r"checkpoint-(0|[1-9][0-9]*)", path.name) for path in self._folder.glob("checkpoint-*"))
        return [int(match[1]) for match in matches if match]

    def _path(self, step: int) -> Path:
        return self._folder / f"checkpoint-{step}"

    def _say(self, text: str) -> None:
        if self._ranks.rank == 0:
            print(text, flush=True)

    def _defer_sigterm(self) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._on_sigterm)
            if SLURM_VARIABLE in os.environ:
                _keep_loader_workers_alive()

    def _on_sigterm(self, number: int, frame: object) -> None:
        self._signalled = True
        if os.getpid() != self._pid:
            # A forked child, such as a pool's worker, has nothing to save and is expected to end.
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)


def _keep_loader_workers_alive() -> None:
    """Slurm sends SIGTERM to every process of a job that it cancels or preempts.

    A DataLoader's worker that dies of it takes the training process with it, before that has saved. This protects the
    workers that are forked from now on: torch calls the hook in each as it starts.
    """
    module, hook = sys.modules.get("torch.utils.data._utils.signal_handling"), "_set_worker_signal_handlers"
    set_handlers = getattr(module, hook, None)
    if not set_handlers or set_handlers.__module__ == __name__:
        return

    def set_ours() -> None:
        set_handlers()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_on_sigterm_from, args=[os.getppid()], daemon=True).start()

    setattr(module, hook, set_ours)


def _exit_on_sigterm_from(parent: int) -> None:
    """The DataLoader ends its workers with the same signal."""
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        continue
    os._exit(0)
