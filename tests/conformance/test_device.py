"""What only a GPU backend has: the self-check and, on a real device, streams and graph capture."""

import pytest
import torch

import sdpa
from sdpa._backends.gpu.backend import GpuBackend
from sdpa._backends.gpu.self_check import first_mismatch
from sdpa._dispatch.ranking import BACKENDS
from sdpa.flash_attn import flash_attn_with_kvcache
from tests.support import oracle
from tests.support.compare import BF16, assert_close, randn
from tests.support.conformance.checks import check
from tests.support.inputs import qkv
from tests.support.sequence_oracle import int32


def test_the_self_check_passes(backend):
    kernels = BACKENDS[backend.name]
    if not isinstance(kernels, GpuBackend):
        pytest.skip("only GPU backends check themselves")
    backend.require(*map(backend.place, backend.qkv(1, 1, 64)))
    device, dtype = torch.device(backend.device), backend.dtypes[0]
    assert first_mismatch(kernels, lambda _: True, device, dtype) is None


@pytest.mark.gpu
def test_on_a_side_stream(backend):
    def behind_slow_work(query, key, value):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        late_query = torch.zeros_like(query)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)  # A launch on any other stream would find zeros.
            out = sdpa.attention(late_query.copy_(query), key, value)
        stream.synchronize()
        return out

    inputs = backend.qkv(100, 100, 64)
    check(backend, *inputs, wrt=())  # Compiling must not hide the race.
    check(backend, *inputs, wrt=(), call=behind_slow_work)


@pytest.mark.gpu
def test_a_captured_decode_step_follows_the_lengths(backend):
    dtype = backend.dtypes[0]
    q, caches = randn(2, 1, 4, 64, dtype=dtype), randn(2, 2, 2000, 1, 64, dtype=dtype)
    q, caches, lengths = map(backend.place, (q, caches, int32([5, 9])))

    def step():
        return flash_attn_with_kvcache(q, *caches, cache_seqlens=lengths)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    lengths.copy_(int32([2000, 700]))
    graph.replay()
    assert_close(captured, step())


@pytest.mark.gpu
def test_deterministic_backward_repeats_bit_for_bit(backend):
    shape, dtype = (1, 2048, 2, 64), backend.dtypes[0]
    inputs = [backend.place(randn(*shape, dtype=dtype)).requires_grad_() for _ in range(3)]

    def gradients():
        out = sdpa.flash_attn.flash_attn_func(*inputs, deterministic=True)
        return torch.autograd.grad(out, inputs, inputs[0].detach())

    first = gradients()
    for _ in range(5):
        assert all(map(torch.equal, gradients(), first))


@pytest.mark.gpu
def test_on_a_device_that_is_not_the_current_one(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = backend.qkv(70, 90, 64)
    with torch.cuda.device(0):
        out = sdpa.attention(*[tensor.to("cuda:1") for tensor in inputs])
        assert torch.cuda.current_device() == 0
    assert out.device == torch.device("cuda:1")
    assert_close(out.cpu(), oracle.attention(*inputs))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", ["boolean", "float32"])
def test_whichever_backend_dispatch_picks_reads_a_mask_rightly(kind):
    inputs, mask = qkv(192, 192, 64, BF16), randn(192, 192)
    mask[5] = -torch.inf
    mask = mask > 0 if kind == "boolean" else mask
    out = sdpa.attention(*[tensor.cuda() for tensor in inputs], mask=mask.cuda())
    assert_close(out.cpu(), oracle.attention(*inputs, mask=mask))
