"""Turning what happened to a launcher or a worker into a failure reason: the cause first, then what to change."""

from __future__ import annotations

import errno
import re
import shutil
import signal
from typing import NamedTuple, Sequence

from . import folders, write_errors
from .secret_values import own_mask

_MOST_DETAIL = 560
_FULL_BELOW_BYTES = 1 << 20

# What a rank sees when another has failed first.
_CONSEQUENCE = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Socket (unexpectedly )?closed|remote process exi[ts]|ncclRemoteError"
    r"|communicator was aborted|gloo/transport|DistNetworkError|DistStoreError|TCPStore|Failed to recv"
    r"|Watchdog caught collective operation timeout",
    re.IGNORECASE,
)
_GPU_MEMORY = re.compile(
    r"(CUDA|HIP) (error: )?out of memory|cuda\.OutOfMemoryError|CUBLAS_STATUS_ALLOC_FAILED"
    r"|(RESOURCE.EXHAUSTED|Resource exhausted).*(memory|OOM)",
    re.DOTALL,
)
# As Python, NumPy, torch, Rust's libraries, C++ and the system say it.
_HOST_MEMORY = re.compile(
    r"MemoryError|DefaultCPUAllocator|memory allocation of \d+ bytes failed|bad_alloc|[Cc]an(no|')t allocate memory"
)
_FULL = re.compile(r"No space left on device", re.IGNORECASE)
_PORT = re.compile(r"address already in use|EADDRINUSE", re.IGNORECASE)
_GPU_MEMORY_ADVICE = (
    "The GPU is out of memory. Try, in this order: a smaller batch size with gradient accumulation to make up for it; "
    "gradient checkpointing; a higher ZeRO stage (--zero 1, 2 or 3), then --offload optimizer; "
    "LoRA (--hp lora_r=16 for the built-in trainer)."
)
_HOST_MEMORY_ADVICE = (
    "The host is out of memory. Try a smaller batch size, shorter examples, fewer workers or dataloader workers, or a "
    "machine with more memory."
)
_SIGNAL_CAUSES = {
    "SIGKILL": "most likely out of host memory. Try fewer dataloader workers, or an instance with more memory",
    "SIGSEGV": "a crash in native code, most often an extension built for another torch",
    "SIGABRT": "most likely a failed check or a failed allocation in native code",
    "SIGBUS": "most likely out of shared memory. Try fewer dataloader workers",
    "SIGILL": "most likely a library built for a newer processor",
    "SIGXFSZ": "for writing too large a file. Raise the limit that `ulimit -f` shows",
}


class LaunchError(Exception):
    """The job cannot go on. The text names the cause and the fix, and becomes the job's failure reason."""


class Failure(NamedTuple):
    text: str
    # A consequence is reported only if no cause turns up.
    consequence: bool = False


def raised(who: str, exception: str, where: str, is_mistake: bool = False) -> Failure:
    if is_mistake:  # Its message has the fix, and no rank or line is to blame.
        return Failure(shorten(exception))
    text = f"{who} raised {shorten(exception)}" + (f" ({where})" if where else "")
    return Failure(_with_advice(text, exception, who), bool(_CONSEQUENCE.search(exception)))


def ended(who: str, status: int, seconds: float, last_lines: Sequence[str]) -> Failure:
    """A process ended with ``status``, negative for a signal, and no exception to show for it."""
    output = own_mask().text("\n".join(last_lines))
    if status < 0:
        name = signal_name(-status)
        cause = _SIGNAL_CAUSES.get(name, "sent by something outside the job")
        if name in ("SIGABRT", "SIGSEGV") and _HOST_MEMORY.search(output) and not _GPU_MEMORY.search(output):
            cause = "out of host memory"
        text = f"{who} was killed by {name} after {seconds:.0f} s, {cause}."
    else:
        text = f"{who} exited with status {status} after {seconds:.0f} s."
    if last_lines and status != -signal.SIGKILL:
        text += f" Its last output:\n{output[-_MOST_DETAIL:]}"
    # torch ends a host's other workers with SIGTERM when one has failed.
    consequence = status == -signal.SIGTERM or (status != -signal.SIGKILL and bool(_CONSEQUENCE.search(output)))
    return Failure(_with_advice(text, output, who), consequence)


def os_error(host: str, error: OSError) -> str:
    return _with_advice(f"The launcher on {host} failed: {error}.", str(error), host)


def is_library(file: str) -> bool:
    """Whether a frame's file belongs to Python or an installed package, not to the user."""
    return bool(re.search(r"/lib(64)?/python[\d.]*/|^<", file))


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def shorten(text: str, most: int = _MOST_DETAIL) -> str:
    text = own_mask().text(text).strip()  # Masking comes first, since half a secret would not be recognised.
    return text if len(text) <= most else f"{text[: most * 3 // 4]} [...] {text[-most // 4 + 7 :]}"


def full_disk() -> str | None:
    """One of the job's folders whose disk has no room left, if there is one."""
    return next((str(f) for f in folders.written() if shutil.disk_usage(f).free < _FULL_BELOW_BYTES), None)


def _with_advice(text: str, evidence: str, who: str) -> str:
    if _GPU_MEMORY.search(evidence):
        return f"{text}\n{_GPU_MEMORY_ADVICE}"
    if _HOST_MEMORY.search(evidence):
        return f"{text}\n{_HOST_MEMORY_ADVICE}"
    if advice := write_errors.ADVICE.get(write_errors.number_in(evidence)):
        return f"{text}\n{advice}"
    if _FULL.search(evidence) or full_disk():
        return f"{text}\n{write_errors.ADVICE[errno.ENOSPC]}"
    if _PORT.search(evidence):
        return f"{text}\nA port that {who} needs is taken. End the process that holds it."
    return text
