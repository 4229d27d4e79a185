"""CPU kernels for the aten operators behind `torch.nn.attention.varlen`, which torch lacks."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from sdpa._api.flash_layout import check_indices, run, set_scoring, varlen_problem
from sdpa._backends.base import Backend, KernelBackend
from sdpa._core.normalise import normalise, without_autocast
from sdpa._core.problem import UNBOUNDED, Problem
from sdpa._dispatch.plan import choose
from sdpa._ops.pair import BACKWARD_OF

_AUTOGRAD_KEYS = DispatchKeySet(DispatchKey.AutogradFunctionality).add(DispatchKey.ADInplaceOrView)


def register(library: torch.library.Library) -> None:
    """Adds the kernels to an aten IMPL library; destroying it removes them."""
    library.impl("_flash_attention_forward", _forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
    if hasattr(torch.ops.aten, "_flash_attention_forward_no_dropout_inplace"):
        library.impl("_flash_attention_forward_no_dropout_inplace", _forward_into, "CPU")


def _problem(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Problem:
    """The problem that `aten::_flash_attention_forward`'s arguments describe."""
    if dropout_p != 0 or return_debug_mask or alibi_slopes is not None:
        raise RuntimeError(
            "on the CPU, _flash_attention_forward serves varlen_attn, which has no dropout_p,"
            " return_debug_mask or alibi_slopes; use sdpa.flash_attn for those"
        )
    if block_table is not None:
        if seqused_k is None:
            raise RuntimeError("seqused_k must give the lengths for block_table, got None")
        cum_seq_k = None
    elif cum_seq_k is None:
        raise RuntimeError("cu_seq_k must be given unless block_table is, got None")
    check_indices(("sequences",), query, seqused_k=seqused_k)

    problem = varlen_problem(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, block_table)
    if value.shape[-1] != query.shape[-1]:
        raise RuntimeError(
            f"value must have the query's head dim {query.shape[-1]} in varlen_attn,"
            f" got {value.shape[-1]}"
        )
    window = [UNBOUNDED if side is None else side for side in (window_size_left, window_size_right)]
    set_scoring(problem, query.shape[-1] ** -0.5 if scale is None else scale, is_causal, window)
    problem.key_ends = seqused_k
    problem.num_splits = num_splits or 0
    problem.for_backward = seqused_k is None  # Autograd is above us, so assume that it is on.
    problem.return_lse = True
    return problem


def _attend(problem: Problem) -> tuple[Tensor, Tensor]:
    """Results in the dtypes that torch's shape functions promise: the query's, and float32."""
    with torch.no_grad(), without_autocast(problem.query.device):
        out, lse = run(problem)
    assert lse is not None
    return out, lse.float()


def _laid_out_like(tensor: Tensor, result: Tensor) -> Tensor:
    """Compiled code relies on `empty_like`'s strides, which are nearly always ours."""
    expected = torch.empty_like(tensor)
    return result if result.stride() == expected.stride() else expected.copy_(result)


def _forward(query: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    out, lse = _attend(_problem(query, *args, **kwargs))
    rng_state, unused = (query.new_zeros(shape, dtype=torch.uint64) for shape in ((2,), ()))
    return _laid_out_like(query, out), lse, rng_state, unused, query.new_empty(0)


def _forward_into(out: Tensor, query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if out.shape != query.shape or out.dtype != query.dtype:
        raise RuntimeError(
            f"out must be {query.dtype} of shape {tuple(query.shape)}, like the query,"
            f" got {out.dtype} of shape {tuple(out.shape)}"
        )
    result, lse = _attend(_problem(query, *args, **kwargs))
    out.copy_(result)
    return lse


def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor,
    cum_seq_k: Tensor,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    **options: Any,
) -> tuple[Tensor, ...]:
    inputs = query, key, value
    problem = _problem(*inputs, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, **options)
    with without_autocast(query.device):
        grads = _gradients(
            problem, grad_out[None].transpose(1, 2), out[None].transpose(1, 2), logsumexp
        )
    return tuple(
        _laid_out_like(tensor, grad[0].transpose(0, 1))
        for tensor, grad in zip(inputs, grads[:3], strict=True)
    )


def _gradients(problem: Problem, grad_out: Tensor, out: Tensor, lse: Tensor) -> Sequence[Tensor]:
    normalise(problem)
    chosen = choose(problem)  # In backward, what is forced is what was forced in forward.
    is_unpadded_kernel = isinstance(chosen, KernelBackend) and chosen.head_dims is None
    # torch saved the LSE in float32, too coarse for float64 gradients.
    if not is_unpadded_kernel or out.dtype == torch.float64:
        return _recomputed_gradients(chosen, problem, grad_out)
    row_max, row_sum = lse[None], (lse[None] != -torch.inf).float()
    backward = BACKWARD_OF[cast(KernelBackend, chosen).forward]
    return backward(grad_out, None, out, row_max, row_sum, False, *problem.arguments())


def _recomputed_gradients(chosen: Backend, problem: Problem, grad_out: Tensor) -> Sequence[Tensor]:
    """Runs forward again under autograd, which is switched off this far down the dispatcher."""
    excluded = torch._C._dispatch_tls_local_exclude_set() - _AUTOGRAD_KEYS
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in (problem.query, problem.key, problem.value)]
        problem.query, problem.key, problem.value = inputs
        return torch.autograd.grad(chosen.run(problem)[0], inputs, grad_out, materialize_grads=True)
