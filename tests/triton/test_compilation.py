"""The kernels compile to machine code for each architecture, and their tiles fit it."""

import re

import pytest
import torch

import sdpa
from sdpa._kernels.configs import HEAD_DIMS, SMALLEST, TABLES
from sdpa.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from sdpa.flex_attention import create_block_mask
from tests.support.compare import BF16, F16, F32, F64, leaf, randn
from tests.support.conformance import instructions
from tests.support.imagined_gpu import A10, A100, B200, H100, MI300X, RTX5090
from tests.support.inputs import qkv
from tests.support.sequence_oracle import int32
from tests.support.triton.compiler import compiled_for

GPUS = {gpu.architecture: gpu for gpu in (A100, A10, H100, MI300X)}
MAIN_KERNELS = {"prefill", "decode", "query_gradients", "key_gradients"}
TENSOR_CORES = {"sm_80": "mma.sync", "sm_86": "mma.sync", "sm_90": "mma.", "gfx942": "v_mfma"}


def functions(rows):
    """A learned relative bias and temperature, within documents."""
    heat, table, document = leaf(randn(4)), leaf(randn(4, 65)), torch.arange(1024) // 300

    def score_mod(score, b, h, i, j):
        return score * heat[h] + table[h, (i - j).clamp(-32, 32)]

    blocks = create_block_mask(
        lambda b, h, i, j: document[i] == document[j], 1, 1, rows, 1024, "cpu"
    )
    return {"score_mod": score_mod, "block_mask": blocks}


def launch_all(dim, dtype, variant):
    """Training and decoding, in shapes that take each table entry's largest tiles."""
    for rows in (256, 16):
        inputs = qkv(rows, 1024, dim, dtype, heads=4, kv_heads=1)
        options = {"causal": True}
        if variant != "basic":
            options |= {"window": (900, 0), "softcap": 30.0, "dropout_p": 0.1, "return_lse": True}
            options |= {"alibi_slopes": randn(4), "sinks": randn(4)}
        if variant == "masked":
            options["mask"] = leaf(randn(1, 4, rows, 1024))
        if variant == "functions":
            options |= functions(rows)
        with torch.set_grad_enabled(rows > 16):
            results = sdpa.attention(*map(leaf, inputs), **options)
        results = [results] if variant == "basic" else results
        if rows > 16:
            torch.autograd.backward(results, [torch.ones_like(result) for result in results])


def launch_tangent(dim, dtype, variant):
    inputs = dict(zip(("query", "key", "value"), qkv(256, 1024, dim, dtype, heads=4), strict=True))
    options = {"causal": True}
    if variant == "masked":
        inputs |= {"mask": randn(1, 4, 256, 1024), "alibi_slopes": randn(4), "sinks": randn(4)}
        options |= {"window": (900, 0), "softcap": 30.0, "dropout_p": 0.1}
    torch.func.jvp(lambda given: sdpa.attention(**given, **options), (inputs,), (inputs,))


def kernels_of(variant):
    listing = {"mark_tiles", "pack_marks"} if variant in ("masked", "functions") else set()
    return MAIN_KERNELS | {"combine"} | listing


def too_large(kernels, gpu):
    shared = {name: max(k.metadata.shared for k in each) for name, each in kernels.items()}
    return {name: size for name, size in shared.items() if size > gpu.shared_memory}


def assembly(kernel):
    return kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]


def table_entries():
    by_default = {
        ("sm_80", 128, F16, "masked"),
        ("sm_90", 128, BF16, "basic"),
        ("gfx942", 64, F32, "basic"),
    }
    for architecture in TABLES:
        for dim in HEAD_DIMS:
            for dtype in (F32, BF16 if architecture == "sm_90" else F16):
                for variant in ("basic", "options", "masked", "functions"):
                    case = architecture, dim, dtype, variant
                    marks = () if case in by_default else pytest.mark.slow
                    yield pytest.param(*case, marks=marks, id="-".join(map(str, case)))


@pytest.mark.parametrize(("architecture", "dim", "dtype", "variant"), list(table_entries()))
def test_table_entries_fit_and_use_tensor_cores(architecture, dim, dtype, variant):
    gpu = GPUS[architecture]
    with compiled_for(gpu) as kernels, sdpa.backend("triton"):
        launch_all(dim, dtype, variant)
    assert kernels.keys() == kernels_of(variant)
    assert too_large(kernels, gpu) == {}
    for name in MAIN_KERNELS:
        assert TENSOR_CORES[architecture] in assembly(kernels[name][0]), name
    if architecture == "sm_90" and dtype != F32:
        assert "wgmma.mma_async" in assembly(kernels["prefill"][0])


@pytest.mark.parametrize(
    ("architecture", "dim", "dtype", "variant"),
    [each for each in table_entries() if each.values[3] in ("basic", "masked")],
)
def test_the_tangent_kernel_fits_and_uses_tensor_cores(architecture, dim, dtype, variant):
    gpu = GPUS[architecture]
    with compiled_for(gpu) as kernels, sdpa.backend("triton"):
        launch_tangent(dim, dtype, variant)
    assert too_large(kernels, gpu) == {}
    assert TENSOR_CORES[architecture] in assembly(kernels["tangent"][0])


@pytest.mark.parametrize(
    "architecture",
    ["sm_80", *(pytest.param(a, marks=pytest.mark.slow) for a in ("sm_90", "gfx942"))],
)
def test_sequence_tables_compile(architecture):
    q, (k, v) = randn(2, 1, 2, 16, dtype=F16), randn(2, 2, 16, 2, 16, dtype=F16)
    one_each, offsets = int32([1, 1]), int32([0, 1, 2])
    with compiled_for(GPUS[architecture]) as kernels, sdpa.backend("triton"):
        flash_attn_with_kvcache(q, k, v, cache_seqlens=one_each, block_table=int32([[0], [1]]))
        flash_attn_with_kvcache(q, k, v, cache_leftpad=one_each, cache_batch_idx=one_each)
        packed = leaf(q[:, 0])
        flash_attn_varlen_func(packed, packed, packed, offsets, offsets, 1, 1).sum().backward()
    assert kernels.keys() == MAIN_KERNELS | {"locate_sequences"}


def test_scores_are_not_fused_and_tiles_are_copied_asynchronously():
    with compiled_for(A100) as kernels, sdpa.backend("triton"):
        sdpa.attention(*qkv(256, 256, 64, F16), causal=True)
    (prefill,) = kernels["prefill"]
    assert re.search(
        r"cp\.async\.cg\.shared\.global.*0x10", assembly(prefill)
    )  # 16 bytes at a time
    assert not prefill.metadata.enable_fp_fusion


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_86", "gfx942"])
def test_the_last_resort_fits_the_smallest_gpus(architecture, monkeypatch):
    monkeypatch.setattr("sdpa._kernels.configs.choose", lambda *_: SMALLEST)
    gpu = GPUS[architecture]
    with compiled_for(gpu) as kernels, sdpa.backend("triton"):
        launch_all(256, F32, "masked")
    assert too_large(kernels, gpu) == {}


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [B200, RTX5090], ids=lambda gpu: gpu.architecture)
@pytest.mark.parametrize(
    ("dim", "dtype", "variant"),
    [(64, F32, "basic"), (128, BF16, "masked"), (128, BF16, "functions"), (256, F16, "basic")],
)
def test_gpus_with_no_table_of_their_own(gpu, dim, dtype, variant):
    with compiled_for(gpu) as kernels, sdpa.backend("triton"):
        launch_all(dim, dtype, variant)
    assert kernels.keys() == kernels_of(variant)
    assert too_large(kernels, gpu) == {}


def test_functions_compile_in_every_kernel(monkeypatch):
    """In tiles that compile quickly. The slow cases above take each table's."""
    monkeypatch.setattr("sdpa._kernels.configs.choose", lambda *_: SMALLEST)
    with compiled_for(H100) as kernels, sdpa.backend("triton"):
        launch_all(16, BF16, "functions")
    assert kernels.keys() == kernels_of("functions")
    assert "atomic_rmw fadd" in kernels["query_gradients"][0].asm["ttir"]
    assert "atomic_rmw" not in kernels["key_gradients"][0].asm["ttir"]


def compile_function(gpu, score_mod):
    with compiled_for(gpu) as kernels, sdpa.backend("triton"):
        sdpa.attention(*qkv(1, 16, 16, F16), score_mod=score_mod)
    return kernels["decode"][0]


@pytest.mark.parametrize("architecture", ["sm_80", pytest.param("gfx942", marks=pytest.mark.slow)])
def test_every_instruction_load_and_cast_compiles(architecture):
    tables = [torch.ones(16, dtype=dtype) for dtype in instructions.DTYPES]

    def score_mod(score, b, h, i, j):
        """On one number for the whole tile. Compiling each for every score would take minutes."""
        total = sum(each[b].to(dtype) for each in tables for dtype in instructions.DTYPES)
        for operation in instructions.INTEGER_OPERATIONS.values():
            total = total + operation(b - 5, b + 2) + operation(b << 40, b + 2)
        for operation in instructions.REAL_OPERATIONS.values():
            total = operation(operation(total, b.float()).double(), b.double()).float()
        return score**total

    assert compile_function(GPUS[architecture], score_mod).kernel


def test_other_numbers_reuse_the_compiled_kernel():
    def shifted(offset, heat):
        return lambda score, b, h, i, j: score * heat + (i + offset - j) // 4

    numbers = [(2, 0.7), (16, 0.5), (-3, 1e30), (100_000, -2.0)]
    assert len({compile_function(A100, shifted(*each)).hash for each in numbers}) == 1
    assert (
        compile_function(A100, shifted(2**40, 0.7)).hash
        != compile_function(A100, shifted(2, 0.7)).hash
    )


@pytest.mark.slow
def test_small_integers_are_not_divided_in_64_bits():
    def divisions(factor):
        kernel = compile_function(A100, lambda score, b, h, i, j: score + j * factor // (i + 2))
        return set(re.findall(r"\bdiv\.(u32|u64)", assembly(kernel)))

    assert divisions(1000) == {"u32"}
    assert "u64" in divisions(2**30)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_80", "gfx942"])
def test_repeatable_gradients_of_captures_compile_without_float_atomics(architecture):
    heat, table = leaf(randn(2, dtype=F64)), leaf(randn(128, dtype=BF16))
    torch.use_deterministic_algorithms(True)
    try:
        with compiled_for(GPUS[architecture]) as kernels, sdpa.backend("triton"):
            sdpa.attention(
                *qkv(64, 64, 32, F16), score_mod=lambda s, b, h, i, j: s * heat[h] + table[i - j]
            ).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    atomics = [re.findall(r"atomic_rmw (\w+)", k.asm["ttir"]) for k in kernels["query_gradients"]]
    assert atomics == [["max", "max"], ["add", "add"]]
