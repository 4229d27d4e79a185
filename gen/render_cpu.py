"""The CPU kernels' instantiation files and lookup table."""

from collections import defaultdict
from pathlib import Path

from gen.files import Source, fill
from gen.variants.cpu import CPU_PASSES, CpuVariant, Isa, cpu_variant, cpu_variants, isas_for
from gen.variants.dtypes import DTYPES, Dtype


def cpu_sources(folder: Path, machine: str) -> dict[Source, str]:
    """Each file with its text.

    The passes for one instruction set and type share a file, because over half of each pass's code
    is common to them, and is then compiled once.
    """
    texts = {Source(folder / "cpu_table.cpp"): _cpu_table(machine)}
    groups = defaultdict(list)
    for variant in cpu_variants(machine):
        groups[variant.isa, variant.argument].append(variant)
    for (isa, argument), variants in groups.items():
        path = folder / f"cpu_{isa.name}_{argument.lower()}.cpp"
        texts[_source(path, isa, [variant.name for variant in variants])] = fill(
            "cpu_kernels.cpp",
            isa=isa.name,
            includes="\n".join(f'#include "cpu/{variant.pass_name}.h"' for variant in variants),
            kernels="\n\n".join(map(_definition, variants)),
        )
    for isa in _interpreting(machine):
        source = _source(folder / f"cpu_{_interpreter(isa)}.cpp", isa, [_interpreter(isa)])
        texts[source] = fill("cpu_interpreter.cpp", isa=isa.name, signature=_factory(isa))
    return texts


def _source(path: Path, isa: Isa, functions: list[str]) -> Source:
    """Of an inline function that several objects define, the linker keeps any one copy, and that
    may hold instructions that the CPU lacks. So a wider instruction set exports nothing else.
    """
    return Source(path, isa.flags, tuple(functions) if isa.flags else ())


def _interpreting(machine: str) -> list[Isa]:
    """Those with an interpreter of their own for score functions."""
    return list(dict.fromkeys(isa.base or isa for isa in isas_for(machine)))


def _interpreter(isa: Isa) -> str:
    return f"interpreter_{(isa.base or isa).name}"


def _factory(isa: Isa) -> str:
    return f"std::unique_ptr<Interpreter> {_interpreter(isa)}(const Routine& routine)"


def _definition(variant: CpuVariant) -> str:
    kernel = f"{variant.isa.name}::{variant.pass_name}<{variant.argument}>"
    return f"{_signature(variant)} {{\n  {kernel}(params, pool);\n}}"


def _signature(variant: CpuVariant) -> str:
    return f"void {variant.name}(const {variant.params}& params, const ThreadPool& pool)"


def _cpu_table(machine: str) -> str:
    isas = isas_for(machine)
    signatures = [*map(_signature, cpu_variants(machine)), *map(_factory, _interpreting(machine))]
    return fill(
        "cpu_table.cpp",
        declarations="\n".join(f"{each};" for each in signatures),
        lookups="\n".join(_cpu_lookup(isa) for isa in isas),
        entries="\n".join(
            f'      {{"{isa.name}", has_{isa.name}, {isa.name}_kernels, {_interpreter(isa)}}},'
            for isa in isas
        ),
    )


def _cpu_lookup(isa: Isa) -> str:
    def case(dtype: Dtype) -> str:
        names = (cpu_variant(isa, name, dtype).name for name in CPU_PASSES)
        return f"    case Dtype::{dtype.enumerator}: return {{{', '.join(names)}}};"

    tests = [f'has_feature("{feature}")' for feature in isa.features]
    return fill(
        "cpu_lookup.cpp",
        isa=isa.name,
        test=" && ".join(tests) or "true",
        cases="\n".join(map(case, DTYPES)),
    )
