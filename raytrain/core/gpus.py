"""What common GPUs can do, from their makers' data sheets."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    name: str
    pattern: str
    """Found in the name that the driver gives."""
    half_tflops: float
    """Dense products of 16-bit matrices, added up in fp32."""
    tf32_tflops: float
    fp32_tflops: float

    def peak_flops(self, precision: str, tf32: bool) -> float:
        full = self.tf32_tflops if tf32 else self.fp32_tflops
        return 1e12 * (full if precision == "fp32" else self.half_tflops)


GPUS = (
    Gpu("B200", r"\bB200", 2250, 1100, 75),
    Gpu("H200 NVL", r"H200 NVL", 835, 417, 60),
    Gpu("H200", r"H200", 989, 494, 67),
    Gpu("H100 NVL", r"H100 NVL", 835, 417, 60),
    Gpu("H100 PCIe", r"H100 PCIe", 756, 378, 51),
    Gpu("H100", r"H100", 989, 494, 67),
    Gpu("A100", r"A100\b", 312, 156, 19.5),
    Gpu("L40S", r"L40S", 362, 183, 91.6),
    Gpu("L4", r"\bL4\b", 121, 60, 30.3),
    Gpu("A10", r"\bA10\b", 125, 62.5, 31.2),
    Gpu("RTX 4090", r"RTX 4090$", 165, 82.6, 82.6),
    Gpu("RTX 3090", r"RTX 3090$", 71, 35.6, 35.6),
    Gpu("V100", r"V100-SXM", 125, 15.7, 15.7),
    Gpu("T4", r"\bT4\b", 65, 8.1, 8.1),
    Gpu("MI300X", r"MI300X", 1307, 654, 163),
)


def known_gpu(name: str) -> Gpu | None:
    """A partition has only a part of its GPU's rate."""
    return None if "MIG" in name else next((gpu for gpu in GPUS if re.search(gpu.pattern, name)), None)
