"""This rank's share of each operator's cost, for `FlopCounterMode`, which cannot look inside."""

from typing import Any

import torch
from torch import Tensor

from sdpa._compat.distributed import group_named
from sdpa._ops.flops import Formula, backward_flops, forward_flops, register_flop_formulas
from sdpa._ops.registration import after
from sdpa.distributed._dtensor import placed
from sdpa.distributed._sequence import forms


def _over_all_ranks_keys(formula: Formula) -> Formula:
    def flops(group_name: Any, backend: str, *arguments: Any) -> int:
        return group_named(group_name).size() * formula(*arguments)

    return flops


def _matmul_flops(x: Tensor, weight: Tensor, *_: Any) -> int:
    return 2 * x.numel() * weight.shape[1]


def _all_gather_matmul_flops(x: Tensor, weight: Tensor, *scalars: Any) -> int:
    group_size = scalars[-1]
    return group_size * _matmul_flops(x, weight)


def count_distributed_flops() -> None:
    formulas: dict[str, Formula] = {
        "sharded_decode": after(len(forms.PREFIX), forward_flops),
        "all_gather_matmul": _all_gather_matmul_flops,
        "matmul_reduce_scatter": _matmul_flops,
    }
    for direction, formula in (("forward", forward_flops), ("backward", backward_flops)):
        formulas[f"ring_attention_{direction}"] = _over_all_ranks_keys(formula)
        formulas[f"all_gather_attention_{direction}"] = _over_all_ranks_keys(formula)
        formulas[f"head_shard_attention_{direction}"] = after(len(forms.PREFIX), formula)
        formulas[f"placed_attention_{direction}"] = after(len(placed.PREFIX), formula)
    ops = torch.ops.sdpa_distributed
    register_flop_formulas({getattr(ops, name).default: each for name, each in formulas.items()})
