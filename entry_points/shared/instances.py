"""The one table of SageMaker training instances. It is here because the launchers need it too.

GPUs, memory and NVMe storage are from EC2's instance descriptions; the EFA columns follow AWS's training toolkit.
"""

from __future__ import annotations

from typing import NamedTuple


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

_G_SIZES = {"": 1, "2": 1, "4": 1, "8": 1, "12": 4, "16": 1, "24": 4, "48": 8}
_G7_SIZES = {"2": 1, "4": 1, "8": 1, "12": 2, "24": 4, "48": 8}

# family: GPU, GB a GPU, GPUs by the number before "xlarge"
_GPU_FAMILIES = {
    "p2": (K80, 12, {"": 1, "8": 8, "16": 16}),
    "p3": (V100, 16, {"2": 1, "8": 4, "16": 8}),
    "p3dn": (V100, 32, {"24": 8}),
    "p4d": (A100, 40, {"24": 8}),
    "p4de": (A100, 80, {"24": 8}),
    "p5": (H100, 80, {"4": 1, "48": 8}),
    "p5e": (H200, 141, {"48": 8}),
    "p5en": (H200, 141, {"48": 8}),
    "p6-b200": (B200, 179, {"48": 8}),
    "p6-b300": (B300, 268, {"48": 8}),
    "g4dn": (T4, 16, {"": 1, "2": 1, "4": 1, "8": 1, "12": 4, "16": 1}),
    "g5": (A10G, 22, _G_SIZES),
    "g6": (L4, 22, _G_SIZES),
    "g6e": (L40S, 44, _G_SIZES),
    "g7": (RTX4500, 32, _G7_SIZES),
    "g7e": (RTX6000, 96, _G7_SIZES),
}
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
# family: GB, in the order of its sizes above
_NVME: dict[str, tuple[int, ...]] = {
    "p3dn": (1800,),
    "p4d p4de": (8000,),
    "p5": (3800, 30400),
    "p5e p5en p6-b200 p6-b300": (30400,),
    "g4dn": (125, 225, 225, 900, 900, 900),
    "g5 g6e": (250, 450, 600, 900, 3800, 1900, 3800, 7600),
    "g6": (250, 450, 600, 900, 3760, 1880, 3760, 7520),
    "g7": (440, 875, 930, 1900, 3800, 7600),
    "g7e": (1900, 1900, 1900, 3800, 7600, 15200),
    "r5d": (75, 150, 300, 600, 1200, 1800, 2400, 3600),
}
_HOST_MEMORY: dict[str, tuple[int, ...]] = {
    "p3": (61, 244, 488),
    "p3dn": (768,),
    "p4d p4de": (1152,),
    "p5": (256, 2048),
    "p5e p5en p6-b200": (2048,),
    "p6-b300": (4096,),
    "g4dn": (16, 32, 64, 128, 192, 256),
    "g5 g6": (16, 32, 64, 128, 192, 256, 384, 768),
    "g6e": (32, 64, 128, 256, 384, 512, 768, 1536),
    "g7": (32, 64, 128, 192, 384, 768),
    "g7e": (64, 128, 256, 512, 1024, 2048),
}


def _table() -> dict[str, Instance]:
    rows = [Instance("ml.t3.medium")]
    for family, (gpu, memory, sizes) in _GPU_FAMILIES.items():
        for size, count in sizes.items():
            key = f"{family}.{size}"
            rows.append(Instance(f"ml.{key}xlarge", count, gpu, memory, key in _EFA, key in _RDMA, key in _SMDDP))
    for families, words in _CPU_FAMILIES.items():
        rows += [Instance(f"ml.{name}.{size.strip('-')}large") for name in families.split() for size in words.split()]
    nvme, memory_gb = _by_name(rows, _NVME), _by_name(rows, _HOST_MEMORY)
    return {
        row.name: row._replace(nvme_gb=nvme.get(row.name, 0), host_memory_gb=memory_gb.get(row.name, 0)) for row in rows
    }


def _by_name(rows: list[Instance], column: dict[str, tuple[int, ...]]) -> dict[str, int]:
    return {
        row.name: amounts[index]
        for families, amounts in column.items()
        for family in families.split()
        for index, row in enumerate(row for row in rows if row.family == family)
    }


INSTANCES = _table()
