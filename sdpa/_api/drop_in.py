"""PyTorch's signature, and what programs may do with the tensors of such a call."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from sdpa._api.dense import is_causal_bias
from sdpa._compat.modes import is_transformed
from sdpa._compat.operators import reshape_fresh
from sdpa._core.broadcasts import snapshot
from sdpa._core.checks import as_number, check_tensors, check_ungrouped_heads
from sdpa._core.folding import Whole
from sdpa._core.jagged import Jagged
from sdpa._core.options import UNBOUNDED
from sdpa._core.problem import Problem, Result, Run
from sdpa._core.symbolic import always
from sdpa._dispatch.plan import plan
from sdpa._dispatch.short_path import try_short_path

_TORCH_FUSES_3D = torch.__version__ >= "2.14"  # As a batch of one.


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`.

    `attn_mask` and `is_causal` may be given together. A row that sees no key gives zeros.
    """
    right = 0 if is_causal else UNBOUNDED
    out = try_short_path(query, key, value, attn_mask, dropout_p, scale, enable_gqa, right)
    if out is not None:
        return out
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    if isinstance(query, Proxy):  # torch.fx records the call whole, as it does PyTorch's.
        return handle_torch_function(
            scaled_dot_product_attention, (query,), *arguments, scale=scale, enable_gqa=enable_gqa
        )
    return TorchCall(*arguments, scale, enable_gqa).run()


class TorchCall:
    """A call with PyTorch's arguments, checked and planned."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None,
        dropout_p: float,
        is_causal: bool,
        scale: float | None,
        enable_gqa: bool,
    ) -> None:
        check_tensors(query, key, value)
        if not enable_gqa:
            check_ungrouped_heads(query, key, value)
        problem = Problem(query, key, value, as_number(scale), attn_mask)
        problem.dropout_p = as_number(dropout_p)
        if is_causal:
            problem.window_right = 0
        if is_causal_bias(attn_mask):
            _translate_causal_bias(problem, attn_mask)
        self._given = query, key, value, problem.mask
        self._enable_gqa = enable_gqa
        self.plan = plan(problem)

    def run(self, instead: Run | None = None) -> Tensor:
        """Where PyTorch cannot fuse, its result is contiguous and may change before backward."""
        out, _ = self.plan.run(instead)
        if out.dim() == 4 or out.is_nested or (out.is_contiguous() and not out.requires_grad):
            return out
        if _TORCH_FUSES_3D and not out.is_contiguous() and self._surely_fuses_3d():
            return out.clone()
        return out.clone(memory_format=torch.contiguous_format)

    def run_on_copies(self) -> Tensor:
        """Like `run`, for programs that change the call's tensors in place before backward.

        Our backward reads the inputs and the output. So does PyTorch's where it fuses a call, but
        elsewhere it keeps copies.
        """
        if isinstance(self.plan.folded, Jagged):
            return self.run()  # PyTorch allows no such change to a jagged call's tensors.
        # A transform's tensors do not show whether an outer level needs their gradients.
        may_need_grad = torch.is_grad_enabled() and is_transformed(self._given)
        if not (may_need_grad or self.plan.folded.problem.needs_grad()):
            out = self.run()
            # PyTorch's result is no view, so it may be detached or changed in place in any mode.
            return out if self._has_operator_layout() else reshape_fresh(out, out.shape)
        is_fused = self._has_operator_layout() and self._surely_fuses(*self._given)
        out = self.run(partial(self._run_on_snapshots, is_fused))
        return out.clone() if may_need_grad or (out.dim() == 4 and not is_fused) else out

    def _run_on_snapshots(self, is_fused: bool, problem: Problem) -> Result:
        if not is_fused:
            problem.query, problem.key = snapshot(problem.query), snapshot(problem.key)
            problem.value = snapshot(problem.value)
        # PyTorch converts a boolean mask in every call.
        if problem.mask is not None and not (is_fused and problem.mask.is_floating_point()):
            problem.mask = snapshot(problem.mask)
        return self.plan.backend.run(problem)

    def _has_operator_layout(self) -> bool:
        folded = self.plan.folded
        return isinstance(folded, Whole) and folded.lead is None

    def _surely_fuses_3d(self) -> bool:
        query, key, value, mask = self._given
        if not query.dim() == key.dim() == value.dim() == 3:
            return False
        mask = None if mask is None else mask[(None,) * (4 - mask.dim())]
        return self._surely_fuses(query[None], key[None], value[None], mask)

    def _surely_fuses(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
        """Whether PyTorch would run a fused kernel on these tensors themselves."""
        problem = self.plan.folded.problem
        if query.is_cpu:
            return (
                not problem.dropout_p
                and (mask is None or (mask.dim() in (2, 4) and not mask.requires_grad))
                and suit_torchs_cpu_kernel(query, key, value, self._enable_gqa)
            )
        pads_dim = query.shape[3] % 8 != 0
        if not query.is_cuda or type(query) is not Tensor or pads_dim:
            return False
        inputs = problem.query, problem.key, problem.value, mask
        call = cuda.SDPAParams(*inputs, problem.dropout_p, False, self._enable_gqa)
        return cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call)


def suit_torchs_cpu_kernel(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Whether PyTorch fuses a call on these tensors, given that their batch sizes agree."""
    return (
        query.dim() == key.dim() == value.dim() == 4
        and value.shape[1] == key.shape[1]
        and (enable_gqa or query.shape[1] == key.shape[1])
        and value.shape[3] == query.shape[3]
        and query.stride(3) == key.stride(3) == value.stride(3) == 1
        and not (always(query.numel() == 0) or always(key.numel() == 0))
    )


def _translate_causal_bias(problem: Problem, bias: Any) -> None:
    """A `CausalBias` holds no data: it stands for a causal window."""
    if problem.window_right == 0:
        raise RuntimeError("is_causal must be False when attn_mask is a CausalBias, got True")
    problem.mask, problem.window_right = None, 0
    problem.bottom_right = bias.variant.name == "LOWER_RIGHT"
