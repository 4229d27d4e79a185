"""One call of every public attention function, all over the same four tensors."""

import torch

import sdpa
from sdpa import flash_attn
from tests.support.compare import assert_close, leaf, randn
from tests.support.spying import BACKWARD, FORWARD, names, operator_calls

# (rows, keys). The first are unlike every other size, so a tracer gives each its own symbol.
LENGTHS = ((13, 19), (5, 70), (40, 40), (33, 7))


def inputs(rows, keys):
    """q, k and v in flash-attn's dense layout, and a bias."""
    return randn(2, rows, 4, 8), randn(2, keys, 4, 8), randn(2, keys, 4, 8), randn(rows, keys)


def _heads_first(*tensors):
    return [tensor.transpose(1, 2) for tensor in tensors]


def _packed(tensor):
    """`(tokens, cu_seqlens, max_seqlen)`."""
    batch, length = tensor.shape[:2]
    return tensor.flatten(0, 1), torch.arange(batch + 1, dtype=torch.int32) * length, length


def drop_in(q, k, v, bias):
    q, k, v = _heads_first(q, k[:, :, :2], v[:, :, :2])
    return sdpa.scaled_dot_product_attention(q, k, v, bias, is_causal=True, enable_gqa=True)


def broadcast(q, k, v, bias):
    return sdpa.scaled_dot_product_attention(q[:, :, 0], k[0, :, 0], v[0, :, 0], bias > -1)


def attention(q, k, v, bias):
    options = {"window": (9, 2), "softcap": 4.0, "alibi_slopes": torch.arange(4) / 8}
    out, lse = sdpa.attention(
        *_heads_first(q, k, v), mask=bias, sinks=q[0, 0, :, 0], return_lse=True, **options
    )
    return out * lse[..., None]


def merge(q, k, v, bias):
    parts = [sdpa.attention(*_heads_first(q, *kv), return_lse=True) for kv in ((k, v), (v, k))]
    return sdpa.merge([out for out, _ in parts], [lse for _, lse in parts])[0]


def dense(q, k, v, bias):
    return flash_attn.flash_attn_func(q, k, v, causal=True)


def kvpacked(q, k, v, bias):
    return flash_attn.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), window_size=(6, 3))


def qkvpacked(q, k, v, bias):
    return flash_attn.flash_attn_qkvpacked_func(torch.stack([v, k, v], 2), softcap=3.0)


def varlen(q, k, v, bias):
    (q, cu_q, rows), (k, cu_k, keys) = _packed(q), _packed(k)
    return flash_attn.flash_attn_varlen_func(q, k, _packed(v)[0], cu_q, cu_k, rows, keys)


def varlen_kvpacked(q, k, v, bias):
    (q, cu_q, rows), (kv, cu_k, keys) = _packed(q), _packed(torch.stack([k, v], 2))
    return flash_attn.flash_attn_varlen_kvpacked_func(q, kv, cu_q, cu_k, rows, keys, causal=True)


def varlen_qkvpacked(q, k, v, bias):
    return flash_attn.flash_attn_varlen_qkvpacked_func(*_packed(torch.stack([v, k, v], 2)))


def with_kvcache(q, k, v, bias):
    k_cache, v_cache, token = k.detach().clone(), v.detach().clone(), q[:, :1].detach()
    out = flash_attn.flash_attn_with_kvcache(
        q, k_cache, v_cache, token, token, cache_seqlens=k.shape[1] - 2, causal=True
    )
    return out * attention(q, k_cache, v_cache, bias).transpose(1, 2)


FUNCTIONS = (
    *(drop_in, broadcast, attention, merge, dense, kvpacked, qkvpacked),
    *(varlen, varlen_kvpacked, varlen_qkvpacked, with_kvcache),
)


def everything(*tensors):
    """One graph for all, since each compilation takes seconds."""
    return [function(*tensors) for function in FUNCTIONS]


def results_and_gradients(function, tensors):
    leaves = [leaf(tensor) for tensor in tensors]
    outs = function(*leaves)
    outs = [outs] if isinstance(outs, torch.Tensor) else outs
    sum(out.sin().sum() for out in outs).backward()
    return [*outs, *[tensor.grad for tensor in leaves if tensor.grad is not None]]


def assert_same_as_eager(traced, eager, tensors):
    """Results and gradients agree, and the traced code runs our kernels both ways."""
    with operator_calls() as calls:
        got = results_and_gradients(traced, tensors)
    assert {FORWARD, BACKWARD} <= names(calls)
    for index, pair in enumerate(zip(got, results_and_gradients(eager, tensors), strict=True)):
        assert_close(*pair, label=f"result {index}")
