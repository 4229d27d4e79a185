"""The CPU kernels' variants: instruction set by pass by type."""

from dataclasses import dataclass

from gen.variants.dtypes import DTYPES, Dtype


@dataclass(frozen=True)
class Isa:
    """An instruction set, with its header in csrc/cpu/simd."""

    name: str
    machine: str | None = None  # None runs everywhere.
    features: tuple[str, ...] = ()  # As both -m and __builtin_cpu_supports spell them.

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(f"-m{feature}" for feature in self.features)


_AVX2 = ("avx2", "fma", "f16c")

# Best first. Each has all the features of those after it.
ISAS = (
    Isa("avx512", "x86_64", (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")),
    Isa("avx2", "x86_64", _AVX2),
    Isa("portable"),
)

CPU_PASSES = ("forward", "decode", "backward")


@dataclass(frozen=True)
class CpuVariant:
    isa: Isa
    pass_name: str
    argument: str  # Of the kernel's template.

    @property
    def name(self) -> str:
        return f"{self.pass_name}_{self.isa.name}_{self.argument.lower()}"

    @property
    def params(self) -> str:
        return "BackwardParams" if self.pass_name == "backward" else "ForwardParams"


def cpu_variant(isa: Isa, pass_name: str, dtype: Dtype) -> CpuVariant:
    """The tiled kernels widen as they pack, so one serves several dtypes. Decode reads in place."""
    return CpuVariant(isa, pass_name, dtype.element if pass_name == "decode" else dtype.accumulator)


def isas_for(machine: str) -> list[Isa]:
    return [isa for isa in ISAS if isa.machine in (None, machine)]


def cpu_variants(machine: str) -> list[CpuVariant]:
    """Each variant once, from the plainest instruction set up."""
    variants = (
        cpu_variant(isa, pass_name, dtype)
        for isa in reversed(isas_for(machine))
        for pass_name in CPU_PASSES
        for dtype in DTYPES
    )
    return list(dict.fromkeys(variants))
