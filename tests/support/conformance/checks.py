"""Run one problem on a backend and on the oracle, and compare every result and gradient."""

from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import sdpa
from tests.support import oracle
from tests.support.compare import (
    F64,
    accumulation_dtype,
    assert_close,
    assert_lse_close,
    leaf,
    randn,
)

QKV = ("query", "key", "value")


class _RandomDraws(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.draws = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.draws.append(result)
        return result


def next_dropout_keep(backend, shape, dropout_p):
    """The weights that the next call must keep, from the seed that it is about to draw."""
    probe = torch.zeros(1, 1, 1, 32, dtype=backend.dtypes[0], device=backend.device)
    gpus = [] if backend.device == "cpu" else [0]
    with torch.random.fork_rng(gpus), sdpa.backend("reference"), _RandomDraws() as spy:
        sdpa.attention(probe, probe, probe, dropout_p=0.5)
    (seed,) = spy.draws
    return oracle.dropout_keep(seed, shape, dropout_p)


def as_pytorch_call(query, key, value, *, mask=None, causal=False, align="top_left", **options):
    """Reach `scaled_dot_product_attention` with the option names of `attention`."""
    assert align == "top_left"
    grouped = query.dim() > 2 and any(
        t.dim() > 2 and 1 < t.size(-3) < query.size(-3) for t in (key, value)
    )
    return sdpa.scaled_dot_product_attention(
        query, key, value, attn_mask=mask, is_causal=causal, enable_gqa=grouped, **options
    )


def check(backend, query, key, value, *, wrt=QKV, grad_out=None, call=sdpa.attention, **options):
    """Compare the output, the LSE if asked for, and the gradients of the arguments in `wrt`.

    Returns the backend's results, on the CPU: `out`, `lse` and `grad_<argument>`.
    """
    given = {"query": query, "key": key, "value": value, **options}
    ours = {name: backend.place(argument) for name, argument in given.items()}
    ours |= {name: leaf(ours[name]) for name in wrt}
    exact = given | {name: leaf(given[name], F64) for name in wrt}
    backend.require(**ours)

    if options.get("dropout_p"):
        shape = (*query.shape[:-1], key.size(-2))
        exact["keep"] = next_dropout_keep(backend, shape, options["dropout_p"])
    got, exact_results = call(**ours), oracle.attention(**exact | {"return_lse": True})
    got, want = (got, exact_results) if options.get("return_lse") else ((got,), exact_results[:1])

    dtype = query.dtype
    assert got[0].dtype == dtype
    assert_close(got[0], want[0], dtype, "out")
    upstream = [randn(*want[0].shape, dtype=dtype) if grad_out is None else grad_out]
    if options.get("return_lse"):
        assert got[1].dtype == accumulation_dtype(dtype)
        assert_lse_close(got[1], want[1], dtype)
        upstream.append(randn(*want[1].shape, dtype=got[1].dtype))
    results = dict(zip(("out", "lse"), got, strict=False))

    if wrt:
        grads = torch.autograd.grad(got, [ours[n] for n in wrt], list(map(backend.place, upstream)))
        leaves = [exact[name] for name in wrt]
        wants = torch.autograd.grad(want, leaves, [g.double() for g in upstream])
        for name, grad, want_grad in zip(wrt, grads, wants, strict=True):
            assert grad.dtype == given[name].dtype
            # A float32 mask beside float64 inputs has a gradient of its own precision.
            coarser = max(dtype, grad.dtype, key=lambda d: torch.finfo(d).eps)
            assert_close(grad, want_grad, coarser, f"grad_{name}")
            results[f"grad_{name}"] = grad
    return SimpleNamespace(**{name: t.detach().cpu() for name, t in results.items()})


def check_drop_in(backend, query, key, value, mask=None, **options):
    """`check` through PyTorch's signature."""
    options |= {"mask": mask, "align": "top_left", "call": as_pytorch_call}
    return check(backend, query, key, value, **options)
