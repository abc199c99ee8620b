"""Spare the kernel from clearing and mapping the same memory at every step. Standard library only.

glibc hands each large tensor back as it is freed. For the gradients alone that can take a fifth of a step on a CPU.
"""

from __future__ import annotations

import ctypes
import os
import platform

_MXFAST, _TRIM_THRESHOLD, _MMAP_MAX = 1, -1, -4


def ask_for_huge_pages() -> None:
    """torch reads this once, at its first tensor."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def keep_freed() -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, -1)
        libc.mallopt(_MXFAST, 0)  # Fast bins keep small leftovers, which stop freed neighbours from merging.
