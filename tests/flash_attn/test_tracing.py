"""No function reads a tensor's values in Python, so each traces whole and serves any length."""

import io

import pytest
import torch

from sdpa.flash_attn import (
    flash_attn_qkvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from tests.support.compare import F32, leaf, randn
from tests.support.sequence_oracle import int32, offsets, rotary_tables


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def compile_once(request):
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield torch.compile(backend=request.param, fullgraph=True, dynamic=True)


def test_training_compiles_once(compile_once):
    def attend(qkv, cu_seqlens, longest):
        packed = flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, longest, causal=True)
        return packed + flash_attn_qkvpacked_func(qkv[None], window_size=(4, 2))[0]

    compiled = compile_once(attend)
    for lengths in ([6, 0, 11, 1], [30, 9]):
        arguments = leaf(randn(sum(lengths), 3, 2, 8)), offsets(lengths), max(lengths)
        outs = [function(*arguments) for function in (compiled, attend)]
        torch.testing.assert_close(*outs)
        torch.testing.assert_close(*(torch.autograd.grad(x.sum(), arguments[0]) for x in outs))


class DecodeStep(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cos, self.sin = map(torch.nn.Buffer, rotary_tables(12, 4, F32))

    def forward(self, q, k_cache, v_cache, k, v, lengths, table):
        return flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, self.cos, self.sin, lengths, block_table=table, causal=True
        )


def step_arguments(lengths, paged):
    torch.manual_seed(1)
    caches = [randn(6, 4, 2, 8) if paged else randn(2, 12, 2, 8) for _ in range(2)]
    table = torch.randperm(6).int().view(2, 3) if paged else None
    return randn(2, 1, 4, 8), *caches, randn(2, 1, 2, 8), randn(2, 1, 2, 8), lengths, table


def assert_same_step(traced, eager, lengths, paged):
    got, want = step_arguments(lengths, paged), step_arguments(lengths, paged)
    torch.testing.assert_close((traced(*got), got), (eager(*want), want))


@pytest.mark.parametrize(
    ("steps", "paged"), [([int32([0, 5]), int32([11, 2])], True), ([5, 9], False)]
)
def test_decode_compiles_once(compile_once, steps, paged):
    step = DecodeStep()
    compiled = compile_once(step)
    for lengths in steps:
        assert_same_step(compiled, step, lengths, paged)


def test_an_exported_decode_step_reloads():
    step, file = DecodeStep(), io.BytesIO()
    torch.export.save(torch.export.export(step, step_arguments(int32([0, 5]), True)), file)
    file.seek(0)
    assert_same_step(torch.export.load(file).module(), step, int32([11, 2]), True)
