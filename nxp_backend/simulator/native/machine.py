"""The CPU that kernels are compiled for."""

import os
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from ...errors import OptionError

VARIABLE = "NXP_BACKEND_ISA"
# The features that each setting leaves on, of those that the CPU has.
_CEILINGS = {
    "baseline": (),
    "avx2": ("avx2",),
    "avxvnni": ("avx2", "avxvnni"),
    "avx512": ("avx2", "avx512bw", "avx512dq", "avx512vl"),
}


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32

    @property
    def lanes(self) -> int:
        """Of int32 in a vector."""
        return self.vector_bytes // 4

    @property
    def multiplies_bytes(self) -> bool:
        """Whether it has VNNI, the only way to multiply bytes on x86 that does not saturate."""
        return self.has("avx512vnni" if self.has("avx512bw") else "avxvnni")


def host() -> Machine:
    return _host(os.environ.get(VARIABLE, ""))


@cache
def _host(ceiling: str) -> Machine:
    features = llvm.get_host_cpu_features()
    if not ceiling:
        return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten())
    if ceiling not in _CEILINGS:
        raise OptionError(f"{VARIABLE} must be one of {', '.join(_CEILINGS)}, or unset, not {ceiling!r}.")
    return Machine(llvm.get_process_triple(), "", ",".join(f"+{f}" for f in _CEILINGS[ceiling] if features.get(f)))
