"""The one table of SageMaker training instances. It is here because the launchers need it too.

GPUs, memory and NVMe storage are from EC2's instance descriptions; the EFA columns follow AWS's training toolkit.
"""

from __future__ import annotations

import itertools
from typing import Iterator, NamedTuple

# The compute capability of Ampere.
FIRST_WITH_BF16 = (8, 0)


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]


class Instance(NamedTuple):
    name: str
    gpus: int = 0
    gpu: Gpu | None = None
    gpu_memory_gb: int = 0
    efa: bool = False
    rdma: bool = False
    smddp: bool = False
    # Where there is any, it is all the storage that a job gets, whatever its volume_size.
    nvme_gb: int = 0
    # Known for the GPU instances from p3 on.
    host_memory_gb: int = 0

    @property
    def family(self) -> str:
        return self.name.split(".")[1]


K80, V100, T4 = Gpu("K80", (3, 7)), Gpu("V100", (7, 0)), Gpu("T4", (7, 5))
A100, A10G, L4, L40S = Gpu("A100", (8, 0)), Gpu("A10G", (8, 6)), Gpu("L4", (8, 9)), Gpu("L40S", (8, 9))
H100, H200 = Gpu("H100", (9, 0)), Gpu("H200", (9, 0))
B200, B300 = Gpu("B200", (10, 0)), Gpu("B300", (10, 3))
RTX4500, RTX6000 = Gpu("RTX PRO 4500", (12, 0)), Gpu("RTX PRO 6000", (12, 0))

# How many GPUs each size has. A size is the number before "xlarge".
_G4_SIZES = {"": 1, "2": 1, "4": 1, "8": 1, "12": 4, "16": 1}
_G_SIZES = {**_G4_SIZES, "24": 4, "48": 8}
_G7_SIZES = {"2": 1, "4": 1, "8": 1, "12": 2, "24": 4, "48": 8}
_G_MEMORY = (16, 32, 64, 128, 192, 256, 384, 768)
_G5_NVME = (250, 450, 600, 900, 3800, 1900, 3800, 7600)

# Each family's GPU, the GB of one GPU, its sizes, and for each size the GB of host memory and of NVMe storage.
_GPU_FAMILIES: dict[str, tuple[Gpu, int, dict[str, int], tuple[int, ...], tuple[int, ...]]] = {
    "p2": (K80, 12, {"": 1, "8": 8, "16": 16}, (0, 0, 0), (0, 0, 0)),
    "p3": (V100, 16, {"2": 1, "8": 4, "16": 8}, (61, 244, 488), (0, 0, 0)),
    "p3dn": (V100, 32, {"24": 8}, (768,), (1800,)),
    "p4d": (A100, 40, {"24": 8}, (1152,), (8000,)),
    "p4de": (A100, 80, {"24": 8}, (1152,), (8000,)),
    "p5": (H100, 80, {"4": 1, "48": 8}, (256, 2048), (3800, 30400)),
    "p5e": (H200, 141, {"48": 8}, (2048,), (30400,)),
    "p5en": (H200, 141, {"48": 8}, (2048,), (30400,)),
    "p6-b200": (B200, 179, {"48": 8}, (2048,), (30400,)),
    "p6-b300": (B300, 268, {"48": 8}, (4096,), (30400,)),
    "g4dn": (T4, 16, _G4_SIZES, (16, 32, 64, 128, 192, 256), (125, 225, 225, 900, 900, 900)),
    "g5": (A10G, 22, _G_SIZES, _G_MEMORY, _G5_NVME),
    "g6": (L4, 22, _G_SIZES, _G_MEMORY, (250, 450, 600, 900, 3760, 1880, 3760, 7520)),
    "g6e": (L40S, 44, _G_SIZES, (32, 64, 128, 256, 384, 512, 768, 1536), _G5_NVME),
    "g7": (RTX4500, 32, _G7_SIZES, (32, 64, 128, 192, 384, 768), (440, 875, 930, 1900, 3800, 7600)),
    "g7e": (RTX6000, 96, _G7_SIZES, (64, 128, 256, 512, 1024, 2048), (1900, 1900, 1900, 3800, 7600, 15200)),
}
# A size is what stands before "large", and a dash is "large" itself.
_CPU_FAMILIES = {
    "c4": "x 2x 4x 8x",
    "c5 c5n": "x 2x 4x 9x 18x",
    "c6i": "x 2x 4x 8x 12x 16x 24x 32x",
    "c8i": "x 2x 4x 8x 12x 16x 24x 32x 48x 96x",
    "m4": "x 2x 4x 10x 16x",
    "m5": "- x 2x 4x 12x 24x",
    "m6i r6i": "- x 2x 4x 8x 12x 16x 24x 32x",
    "c7i m7i r7i": "- x 2x 4x 8x 12x 16x 24x 48x",
    "m8i r8i": "- x 2x 4x 8x 12x 16x 24x 32x 48x 96x",
    "r5 r5d": "- x 2x 4x 8x 12x 16x 24x",
    "c7i-flex c8i-flex": "x 2x 4x 8x 12x 16x",
    "m7i-flex m8i-flex r8i-flex": "- x 2x 4x 8x 12x 16x",
    "t3": "- x 2x",
}
_SMDDP = {"p3.16", "p3dn.24", "p4d.24", "p4de.24"}
_RDMA = {"p4d.24", "p4de.24", "p5.48", "p5e.48", "p5en.48", "p6-b200.48", "p6-b300.48"}
_EFA = _RDMA | {"p3dn.24", "g4dn.8", "g4dn.12", "g5.48"}
# The only CPU family with NVMe storage, in GB for each of its sizes.
_CPU_NVME = {"r5d": (75, 150, 300, 600, 1200, 1800, 2400, 3600)}


def _rows() -> Iterator[Instance]:
    yield Instance("ml.t3.medium")
    for family, (gpu, gpu_memory, sizes, host_memories, disks) in _GPU_FAMILIES.items():
        for (size, count), host_memory, nvme in zip(sizes.items(), host_memories, disks):
            key = f"{family}.{size}"
            efa, rdma, smddp = key in _EFA, key in _RDMA, key in _SMDDP
            yield Instance(f"ml.{key}xlarge", count, gpu, gpu_memory, efa, rdma, smddp, nvme, host_memory)
    for families, words in _CPU_FAMILIES.items():
        for family in families.split():
            for size, nvme in itertools.zip_longest(words.split(), _CPU_NVME.get(family, ())):
                yield Instance(f"ml.{family}.{size.strip('-')}large", nvme_gb=nvme or 0)


INSTANCES = {row.name: row for row in _rows()}
