"""`flex_attention`."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from sdpa._api.flex import flex_results


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """Attention over `(batch, heads, length, dim)` tensors, with any function of the scores.

    Args:
        score_mod: `(score, batch, head, row, key) -> score`. Tensors that it captures may learn.
        block_mask: Which blocks of scores are visible, and the `mask_mod` that decides within them.
        scale: Multiplies the scores before `score_mod`. The default is `dim ** -0.5`.
        enable_gqa: Lets keys and values have fewer heads than the query.
        return_lse: Returns `(out, lse)`.
        kernel_options: Ignored, since they tune PyTorch's own kernels.
        return_aux: Returns `(out, AuxOutput)`. The LSE is differentiable, and `max_scores` is not.
    """
    arguments = query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse
    return flex_results(arguments, return_aux, AuxOutput)
