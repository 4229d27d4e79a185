"""The kernels compile to machine code for each architecture, and their tiles fit it."""

import re

import pytest
import torch

import sdpa
from sdpa._kernels.configs import HEAD_DIMS, SMALLEST, TABLES
from sdpa.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from tests.support.compare import BF16, F16, F32, leaf, randn
from tests.support.imagined_gpu import A10, A100, B200, H100, MI300X, RTX5090
from tests.support.inputs import qkv
from tests.support.sequence_oracle import int32
from tests.support.triton.compiler import compiled_for

GPUS = {gpu.architecture: gpu for gpu in (A100, A10, H100, MI300X)}
MAIN_KERNELS = {"prefill", "decode", "query_gradients", "key_gradients"}
TENSOR_CORES = {"sm_80": "mma.sync", "sm_86": "mma.sync", "sm_90": "mma.", "gfx942": "v_mfma"}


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
        with torch.set_grad_enabled(rows > 16):
            results = sdpa.attention(*map(leaf, inputs), **options)
        results = [results] if variant == "basic" else results
        if rows > 16:
            torch.autograd.backward(results, [torch.ones_like(result) for result in results])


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
                for variant in ("basic", "options", "masked"):
                    case = architecture, dim, dtype, variant
                    marks = () if case in by_default else pytest.mark.slow
                    yield pytest.param(*case, marks=marks, id="-".join(map(str, case)))


@pytest.mark.parametrize(("architecture", "dim", "dtype", "variant"), list(table_entries()))
def test_table_entries_fit_and_use_tensor_cores(architecture, dim, dtype, variant):
    gpu = GPUS[architecture]
    with compiled_for(gpu) as kernels, sdpa.backend("triton"):
        launch_all(dim, dtype, variant)
    assert kernels.keys() == MAIN_KERNELS | {"combine"}
    assert {
        n: k.metadata.shared for n, (k,) in kernels.items() if k.metadata.shared > gpu.shared_memory
    } == {}
    for name in MAIN_KERNELS:
        assert TENSOR_CORES[architecture] in assembly(kernels[name][0]), name
    if architecture == "sm_90" and dtype != F32:
        assert "wgmma.mma_async" in assembly(kernels["prefill"][0])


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
    assert max(kernel.metadata.shared for (kernel,) in kernels.values()) <= gpu.shared_memory


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [B200, RTX5090], ids=lambda gpu: gpu.architecture)
@pytest.mark.parametrize(
    ("dim", "dtype", "variant"), [(64, F32, "basic"), (128, BF16, "masked"), (256, F16, "basic")]
)
def test_gpus_with_no_table_of_their_own(gpu, dim, dtype, variant):
    with compiled_for(gpu) as kernels, sdpa.backend("triton"):
        launch_all(dim, dtype, variant)
    assert kernels.keys() == MAIN_KERNELS | {"combine"}
    assert max(kernel.metadata.shared for (kernel,) in kernels.values()) <= gpu.shared_memory
