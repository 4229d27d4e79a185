"""Our operators are captured whole: they never wait for the device, and freeze no value."""

from contextlib import nullcontext

import pytest
import torch
from torch._dynamo.utils import counters

import sdpa
from sdpa.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from tests.support.compare import assert_close
from tests.support.graphs.calls import counts, replaying

HEADS, DIM = 4, 32


@pytest.fixture
def randn(device):
    """Inputs that the device's own kernels serve. On the CPU, those are forced."""
    dtype = torch.float32 if device == "cpu" else torch.float16
    with sdpa.backend("cpu") if device == "cpu" else nullcontext():
        yield lambda *shape: torch.randn(shape, dtype=dtype, device=device)


def int32(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def test_attention_with_every_option(randn):
    def fn(query, key, value, mask, slopes, sinks):
        options = {"mask": mask, "alibi_slopes": slopes, "sinks": sinks, "softcap": 5.0}
        return sdpa.attention(query, key, value, window=(9, 2), return_lse=True, **options)

    step = sdpa.graphed(fn)
    for _ in range(5):
        qkv = [randn(2, heads, 20, DIM) for heads in (HEADS, 2, 2)]
        args = *qkv, randn(2, 1, 20, 20) > 0, randn(HEADS).abs(), randn(HEADS)
        torch.testing.assert_close(step(*args), fn(*args), rtol=0, atol=0)
    assert counts(step) == (3, 2, 0)


def test_varlen_follows_its_offsets(device, randn):
    def fn(qkv, offsets):
        return flash_attn_varlen_func(*qkv, offsets, offsets, 12, 12, causal=True)

    step = sdpa.graphed(fn)
    for cut in (3, 7, 1, 11, 6):
        args = randn(3, 12, HEADS, DIM), int32(device, 0, cut, 12)
        assert torch.equal(step(*args), fn(*args))
    assert counts(step) == (3, 2, 0)


@pytest.mark.parametrize("paged", [False, True], ids=["dense", "paged"])
def test_a_decode_loop_over_a_kv_cache(device, randn, paged):
    table = int32(device, [2, 0], [1, 3]) if paged else None
    cos, sin = randn(2, 32, DIM // 2)

    def decode(qkv, cache, lengths):
        out = flash_attn_with_kvcache(
            qkv[0], *cache, *qkv[1:], cos, sin, lengths, block_table=table, causal=True
        )
        lengths += 1
        return out

    step = sdpa.graphed(decode, static=["cache", "lengths"])
    shape = (4, 16) if paged else (2, 32)
    state = randn(2, *shape, HEADS, DIM), int32(device, 3, 12)
    eager_state = [tensor.clone() for tensor in state]
    for _ in range(8):
        qkv = randn(3, 2, 1, HEADS, DIM)
        assert torch.equal(step(qkv, *state), decode(qkv, *eager_state))
    assert torch.equal(state[0], eager_state[0]) and state[1].tolist() == [11, 20]
    assert counts(step) == (6, 2, 0)


def test_a_cache_that_is_not_static_raises(device, randn):
    def decode(q, k_cache, v_cache, lengths):
        return flash_attn_with_kvcache(q, k_cache, v_cache, q, q, cache_seqlens=lengths)

    caches = [randn(1, 8, HEADS, DIM) for _ in range(2)]
    with pytest.raises(RuntimeError, match="changed v_cache"):
        sdpa.graphed(decode, static="k_cache")(randn(1, 1, HEADS, DIM), *caches, int32(device, 2))


def dropped(query, key, value):
    return sdpa.attention(query, key, value, dropout_p=0.5)


@pytest.fixture
def dropout_inputs(device, randn):
    """With these, the output shows the weights, and which were dropped."""
    query, key = randn(2, 1, HEADS, DIM, DIM) / 4
    inputs = query, key, torch.eye(DIM).to(query).repeat(1, HEADS, 1, 1)
    # Asking for the LSE rules out PyTorch, which would hand this call to cuDNN.
    name = sdpa.explain(*inputs, dropout_p=0.5, return_lse=True).backend
    assert name in ("cpu", "cuda", "triton")
    with sdpa.backend(name):
        yield inputs


def assert_new_patterns(outputs):
    patterns = torch.stack([out != 0 for out in outputs]).flatten(1).float()
    assert ((patterns.mean(1) - 0.5).abs() < 0.05).all()
    agreement = 1 - torch.pdist(patterns, p=1) / patterns.shape[1]
    assert ((agreement - 0.5).abs() < 0.05).all()


def test_every_replay_draws_a_new_dropout_pattern(dropout_inputs):
    step = replaying(dropped, *dropout_inputs)
    assert_new_patterns([step(*dropout_inputs).clone() for _ in range(4)])
    assert counts(step) == (4, 2, 0)


def test_replays_follow_the_generators_seed(dropout_inputs):
    step, outputs = replaying(dropped, *dropout_inputs), []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        outputs.append(step(*dropout_inputs).clone())
    assert torch.equal(outputs[0], outputs[2]) and not torch.equal(outputs[0], outputs[1])


def test_a_captured_backward_uses_its_forwards_pattern(dropout_inputs):
    def training_step(query, key, value):
        value = value.detach().requires_grad_()
        out = dropped(query, key, value)
        return out.detach(), torch.autograd.grad(out, value, value.detach())[0]

    step, outputs = replaying(training_step, *dropout_inputs), []
    for _ in range(3):
        out, grad_value = (tensor.clone() for tensor in step(*dropout_inputs))
        assert_close(grad_value, out.mT)  # Both are the dropped weights.
        outputs.append(out)
    assert_new_patterns(outputs)
    assert counts(step) == (3, 2, 0)


def test_torch_cuda_graph(device, dropout_inputs):
    if device != "cuda":
        pytest.skip("needs a CUDA device")
    dropped(*dropout_inputs)
    graph, outputs = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        out = dropped(*dropout_inputs)
    for _ in range(3):
        graph.replay()
        outputs.append(out.clone())
    assert_new_patterns(outputs)


@pytest.mark.slow
def test_reduce_overhead(device, dropout_inputs):
    """On the CPU, Inductor compiles the same graph and captures nothing."""
    torch.compiler.reset()
    counters.clear()
    step = torch.compile(dropped, mode="reduce-overhead", fullgraph=True)
    assert_new_patterns([step(*dropout_inputs).clone() for _ in range(5)])
    assert device == "cpu" or not counters["inductor"]["cudagraph_skips"]
