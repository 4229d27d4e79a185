"""The kernels compile to machine code for each architecture, and their tiles fit it."""

import itertools
import re

import pytest
import torch

import sdpa
from sdpa._kernels import configs
from sdpa._kernels.configs import HEAD_DIMS, SMALLEST, TABLES
from sdpa.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from sdpa.flex_attention import create_block_mask
from tests.support.compare import BF16, F16, F32, F64, leaf, randn
from tests.support.conformance import instructions
from tests.support.imagined_gpu import A10, A100, B200, H100, MI300X, RTX5090
from tests.support.inputs import qkv
from tests.support.quantized import BYTES
from tests.support.sequence_oracle import int32
from tests.support.triton.candidates import MOST_CANDIDATES, candidate
from tests.support.triton.compiler import compiled_for, counted_for, stack_bytes

GPUS = {gpu.architecture: gpu for gpu in (A100, A10, H100, MI300X)}
MAIN_KERNELS = {"prefill", "decode", "query_gradients", "key_gradients"}
TENSOR_CORES = {"sm_80": "mma.sync", "sm_86": "mma.sync", "sm_90": "mma.", "gfx942": "v_mfma"}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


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
    if architecture == "sm_90" and dtype != F32 and dim <= 128:  # Backward's tile is then short.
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


def calls_of_length(length):
    rows, keys = length + 16, length + 256
    yield lambda: sdpa.attention(*map(leaf, qkv(rows, length, 16, F16)), window=(length, 0))
    yield lambda: sdpa.attention(*qkv(1, keys, 16, F16), mask=torch.rand(keys) < 0.5)
    bias, offsets = randn(rows), int32([0, length])
    yield lambda: sdpa.attention(
        *qkv(rows, keys, 16, F16), score_mod=lambda score, b, h, i, j: score + bias[i]
    )
    packed = randn(rows, 2, 16, dtype=F16)
    yield lambda: flash_attn_varlen_func(packed, packed, packed, offsets, offsets, rows, length)
    pages, table = randn(1, 16, 2, 16, dtype=F16), int32([[0] * length])
    yield lambda: flash_attn_with_kvcache(
        pages[:, :1], pages, pages, block_table=table, num_splits=1
    )


def test_lengths_compile_no_further_kernel():
    for calls in zip(*map(calls_of_length, (1, 2, 16, 17, 48, 111)), strict=True):
        with counted_for(A100) as keys, sdpa.backend("triton"):
            for call in calls:
                if (out := call()).requires_grad:
                    out.backward(torch.empty_like(out))
        assert {len(each) for each in keys.values()} == {1}, keys.keys()


def test_the_number_of_splits_compiles_no_further_kernel():
    with counted_for(A100) as keys, sdpa.backend("triton"):
        for splits in (2, 16, 17, 64):
            sdpa.attention(*qkv(1, 256 * splits, 16, F16, heads=1))
    assert {name: len(each) for name, each in keys.items()} == {"decode": 1, "combine": 1}


def train_with_a_boolean_mask(rows, keys, dim):
    inputs = map(leaf, qkv(rows, keys, dim, F16, heads=4, kv_heads=1))
    out = sdpa.attention(*inputs, mask=torch.rand(rows, keys) < 0.5)
    out.backward(torch.empty_like(out))


def test_the_softmax_stays_in_the_tensor_cores_layout_beside_a_ragged_mask():
    with compiled_for(H100) as kernels, sdpa.backend("triton"):
        sdpa.attention(*qkv(251, 1021, 128, F16), mask=torch.rand(251, 1021) < 0.5)
    assert stack_bytes(kernels["prefill"][0]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_90"])
def test_a_boolean_mask_with_odd_lengths_hardly_spills(architecture, dim):
    with compiled_for(GPUS[architecture]) as kernels, sdpa.backend("triton"):
        train_with_a_boolean_mask(251, 1021, dim)
        sdpa.attention(*qkv(3, 1021, dim, F16, heads=4, kv_heads=1), mask=torch.rand(1021) < 0.5)
    assert too_large(kernels, GPUS[architecture]) == {}
    stacks = {name: stack_bytes(kernels[name][0]) for name in MAIN_KERNELS}
    assert max(stacks.values()) <= 128, stacks


@pytest.mark.slow
def test_an_aligned_mask_is_copied_in_runs():
    with compiled_for(A100) as kernels, sdpa.backend("triton"):
        train_with_a_boolean_mask(256, 1024, 64)
    for name in MAIN_KERNELS - {"decode"}:
        assert not re.search(r"ld\.global\.[bu]8", assembly(kernels[name][0])), name


@pytest.mark.parametrize(
    ("architecture", "byte", "rows"),
    [
        case if case == ("sm_80", torch.float8_e4m3fn, 1) else slow(*case)
        for case in itertools.product(("sm_80", "sm_90", "gfx942"), BYTES, (1, 256))
    ],
    ids=str,
)
def test_8_bit_keys_and_values(architecture, byte, rows):
    query, key, value = qkv(rows, 300, 128, BF16, heads=8, kv_heads=2)
    (key, key_scales), (value, value_scales) = (sdpa.quantize(x, byte) for x in (key, value))
    with compiled_for(GPUS[architecture]) as kernels, sdpa.backend("triton"):
        sdpa.attention(query, key, value, key_scales=key_scales, value_scales=value_scales)
    ((kernel,),) = kernels.values()
    assert too_large(kernels, GPUS[architecture]) == {}
    assert TENSOR_CORES[architecture] in assembly(kernel)
    if architecture != "gfx942":
        assert stack_bytes(kernel) <= 128
        assert not re.search(r"ld\.global\.[bu]8", assembly(kernel))


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "dtype"), [(128, BF16), (256, BF16), (256, F32)], ids=str)
@pytest.mark.parametrize("architecture", TABLES)
def test_widened_tiles_fit_beside_a_mask(architecture, dim, dtype):
    with compiled_for(GPUS[architecture]) as kernels, sdpa.backend("triton"):
        for rows in (256, 16):
            query, *cache = qkv(rows, 304, dim, dtype, heads=4, kv_heads=1)
            (key, key_scales), (value, scales) = (sdpa.quantize(x, torch.int8) for x in cache)
            options = {"key_scales": key_scales, "value_scales": scales, "mask": randn(rows, 304)}
            sdpa.attention(query, key, value, **options)
    assert kernels.keys() >= {"prefill", "decode"}
    assert too_large(kernels, GPUS[architecture]) == {}


def decode_latent(dtype=BF16):
    query, cache = randn(1, 1, 128, 576, dtype=BF16), randn(2, 64, 1, 576).to(dtype)
    scales = None if dtype == BF16 else torch.ones(2, 64, 1)
    tables = {"block_table": int32([[0, 1] * 4]), "k_scales": scales, "v_scales": scales}
    flash_attn_with_kvcache(query, cache, cache[..., :512], cache_seqlens=500, **tables)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("architecture", TABLES)
def test_latent_decode_fits_and_reads_its_cache_once(architecture, dtype):
    with compiled_for(GPUS[architecture]) as kernels, sdpa.backend("triton"):
        decode_latent(dtype)
    (decode,) = kernels["decode"]
    assert too_large(kernels, GPUS[architecture]) == {}
    assert TENSOR_CORES[architecture] in assembly(decode)
    loads = re.findall(r"tt\.load .*: tensor<\d+x(\d+)x!tt\.ptr", decode.asm["ttir"])
    assert loads == ["512", "64"] * 3  # The query's, and the keys' in each of two loops.
    if architecture != "gfx942":
        assert stack_bytes(decode) <= 128 and stack_bytes(kernels["combine"][0]) == 0


def products_of_scores(gpu, element_size, dim, mask):
    """How tall each of training's kernels makes them, with every candidate."""
    for kernel in ("prefill", "query_gradients", "key_gradients"):
        fixed = configs.choose(gpu, kernel, element_size, dim, mask, True)
        is_transposed = kernel == "key_gradients" and element_size == 2
        for each in (
            configs.candidates(gpu, kernel, fixed, dim, True) if element_size == 2 else [fixed]
        ):
            yield each.keys if is_transposed else each.rows


@pytest.mark.parametrize("gpu", [H100, B200], ids=lambda gpu: gpu.architecture)
def test_forward_and_backward_take_tiles_for_one_instruction(gpu):
    for case in itertools.product((2, 4), HEAD_DIMS, ("none", "tiles", "ragged")):
        assert len({height >= 64 for height in products_of_scores(gpu, *case)}) == 1, case


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "dtype"), [(32, F32), (64, F32), (32, BF16), (256, BF16)], ids=str)
def test_forward_and_backward_compile_to_one_instruction(dim, dtype):
    with compiled_for(H100) as kernels, sdpa.backend("triton"):
        launch_all(dim, dtype, "basic")
    first_products = {
        re.search(r"warp_group_dot|tt\.dot", kernels[name][0].asm["ttgir"])[0]
        for name in MAIN_KERNELS - {"decode"}
    }
    assert len(first_products) == 1


def test_no_tile_is_like_the_one_that_triton_miscompiles_on_hopper():
    for mask in ("none", "tiles", "ragged"):
        fixed = configs.choose(H100, "key_gradients", 2, 32, mask, True)
        candidates = configs.candidates(H100, "key_gradients", fixed, 32, True)
        assert (64, 128) not in [(each.rows, each.keys) for each in candidates]


@pytest.mark.slow
@pytest.mark.parametrize("index", range(1, MOST_CANDIDATES))
@pytest.mark.parametrize("dim", [*HEAD_DIMS, 576])
@pytest.mark.parametrize("gpu", [*GPUS.values(), B200, RTX5090], ids=lambda gpu: gpu.architecture)
def test_every_candidate_compiles_and_fits(gpu, dim, index):
    with compiled_for(gpu) as kernels, sdpa.backend("triton"), candidate(index) as taken:
        if dim > HEAD_DIMS[-1]:
            decode_latent()
        else:
            launch_all(dim, BF16, "basic")
            launch_tangent(dim, BF16, "basic")
    assert too_large(kernels, gpu) == {}
    for name, config in taken.items():
        assert ("cp.async.bulk.tensor" in assembly(kernels[name][-1])) == config.descriptors, name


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
    assert atomics == [["max"] * 4, ["add"] * 4]  # Two captures, in each of two loops.
