"""Letting a job's workers agree on something small, through whichever process group the script has set up."""

from __future__ import annotations

import json
import os
import sys
from typing import Any


class Ranks:
    def __init__(self) -> None:
        distributed, xla = sys.modules.get("torch.distributed"), sys.modules.get("torch_xla.core.xla_model")
        self._xla = None
        self.rank, self.size, self.local_rank = 0, 1, int(os.environ.get("LOCAL_RANK") or 0)
        if xla and hasattr(xla, "xrt_world_size") and xla.xrt_world_size() > 1:
            self._xla = xla
            self.rank, self.size, self.local_rank = xla.get_ordinal(), xla.xrt_world_size(), xla.get_local_ordinal()
        elif distributed and distributed.is_available() and distributed.is_initialized():
            self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        elif int(os.environ.get("WORLD_SIZE") or 1) > 1:
            raise RuntimeError(
                "Several workers share checkpoints through torch.distributed: call init_process_group first."
            )

    def gather(self, data: object) -> list[Any]:
        """Every rank's JSON ``data``, in rank order. Every rank has to call this."""
        if self.size == 1:
            return [data]
        if self._xla:
            return [json.loads(text) for text in self._xla.mesh_reduce("sm_launch", json.dumps(data), list)]
        encoded = list(json.dumps(data).encode())
        longest = int(self._share([len(encoded)], 1).max())
        return [json.loads(bytes(row).rstrip(b"\0")) for row in self._share(encoded, longest).int().tolist()]

    def wait(self) -> None:
        self.gather(None)

    def _share(self, numbers: list[int], width: int) -> Any:
        """A row from each rank. A sum of float32 is the one collective that gloo, NCCL and SMDDP all have."""
        torch, distributed = sys.modules["torch"], sys.modules["torch.distributed"]
        on_gpu = distributed.get_backend() != "gloo" and torch.cuda.is_available()
        rows = torch.zeros(self.size, width, dtype=torch.float32, device="cpu")
        rows[self.rank, : len(numbers)] = torch.tensor(numbers, dtype=torch.float32, device="cpu")
        rows = rows.cuda(self.local_rank) if on_gpu else rows
        distributed.all_reduce(rows)
        return rows.cpu()
