"""The CPU kernels' variants: instruction set by pass by type."""

from dataclasses import dataclass

from gen.variants.dtypes import BFLOAT16, DTYPES, Dtype


@dataclass(frozen=True)
class Isa:
    """An instruction set, with its header in csrc/cpu/simd."""

    name: str
    machine: str | None = None  # None runs everywhere.
    features: tuple[str, ...] = ()  # As the compiler's -m options spell them.
    # Set for one that only adds bfloat16 products, and leaves all else to this one.
    base: "Isa | None" = None

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(f"-m{feature}" for feature in self.features)


AVX2 = Isa("avx2", "x86_64", ("avx2", "fma", "f16c"))
AVX512 = Isa("avx512", "x86_64", (*AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"))
AVX512_BF16 = Isa("avx512bf16", "x86_64", (*AVX512.features, "avx512bf16"), AVX512)
AMX = Isa("amx", "x86_64", (*AVX512_BF16.features, "amx-tile", "amx-bf16"), AVX512)

# Best first. Each has all the features of those after it on the same machine.
ISAS = (AMX, AVX512_BF16, AVX512, AVX2, Isa("neon", "aarch64"), Isa("portable"))

# With their parameters, in the order of the struct `Kernels`.
CPU_PASSES = {
    "forward": "ForwardParams",
    "decode": "ForwardParams",
    "backward": "BackwardParams",
    "decode_backward": "BackwardParams",
    "tangent": "TangentParams",
    "backward_tangent": "BackwardTangentParams",
}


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
        return CPU_PASSES[self.pass_name]


def cpu_variant(isa: Isa, pass_name: str, dtype: Dtype) -> CpuVariant:
    """The kernel that serves a pass in a dtype."""
    if isa.base and dtype is BFLOAT16 and pass_name in ("forward", "backward"):
        return CpuVariant(isa, pass_name, dtype.element)
    # These widen as they read, so one serves several dtypes.
    return CpuVariant(isa.base or isa, pass_name, dtype.accumulator)


def isas_for(machine: str) -> list[Isa]:
    machine = "aarch64" if machine == "arm64" else machine
    return [isa for isa in ISAS if isa.machine in (None, machine)]


def cpu_variants(machine: str) -> list[CpuVariant]:
    """Each variant once."""
    variants = (
        cpu_variant(isa, pass_name, dtype)
        for isa in isas_for(machine)
        for pass_name in CPU_PASSES
        for dtype in DTYPES
    )
    return list(dict.fromkeys(variants))
