"""`classify_blocks`: which blocks a mask program hides, shows in part, or shows in full."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sdpa import _C  # noqa: F401  It defines the operator, and its CPU kernel.
from sdpa._core.function_formula import spread
from sdpa._core.programs.evaluation import evaluate
from sdpa._core.programs.reading import read_program
from sdpa._ops.vmap import map_by_loop

_SCORES_IN_A_STRIP = 1 << 22

classify_blocks = torch.ops.sdpa.classify_blocks.default


def classify_in_strips(
    shown: Callable[[Sequence[Tensor]], tuple[Tensor, Tensor | None]],
    like: Tensor,
    sizes: Sequence[int],
    block: Sequence[int],
) -> Tensor:
    """The same from tensors. `shown` gives the mask and its faults for some of the indices.

    A fault leaves its block partial, so that attention meets it again.
    """
    batch, heads, rows, keys = [torch.arange(size, device=like.device) for size in sizes]
    block_rows, block_keys = [
        min(side, size + 1) for side, size in zip(block, sizes[2:], strict=True)
    ]
    states = _new_states(like, *sizes, *block)
    if states.numel() == 0:
        return states

    def in_blocks(mask: Tensor, height: int) -> Tensor:
        """As in PyTorch, a block that reaches past an edge is never full."""
        mask = mask.expand(*sizes[:2], height, len(keys))
        mask = pad(mask, (0, -len(keys) % block_keys, 0, -height % block_rows))
        return mask.unflatten(3, (-1, block_keys)).unflatten(2, (-1, block_rows))

    bands = max(_SCORES_IN_A_STRIP // (len(batch) * len(heads) * len(keys) * block_rows), 1)
    for first in range(0, states.shape[2], bands):
        strip = rows[first * block_rows : (first + bands) * block_rows]
        mask, fault = shown([batch, heads, strip, keys])
        maybe, surely = (mask, mask) if fault is None else (mask | fault, mask & ~fault)
        some, every = in_blocks(maybe, len(strip)), in_blocks(surely, len(strip))
        states[:, :, first : first + bands] = some.any((3, 5)).byte() + every.all((3, 5))
    return states


def _new_states(like: Tensor, *numbers: int) -> Tensor:
    batch, heads, rows, keys, block_rows, block_keys = numbers
    bands, columns = (rows + block_rows - 1) // block_rows, (keys + block_keys - 1) // block_keys
    return like.new_empty((batch, heads, bands, columns), dtype=torch.uint8)


def _on_any_device(
    like: Tensor, words: list[int], integers: list[int], captures: list[Tensor], *numbers: int
) -> Tensor:
    program = read_program(words, "mask", torch.float32, integers, captures)
    run = partial(evaluate, program, integers, captures)
    return classify_in_strips(lambda counts: run(spread(counts)), like, numbers[:4], numbers[4:])


def _fake(like: Tensor, words: Any, integers: Any, captures: Any, *numbers: int) -> Tensor:
    return _new_states(like, *numbers)


def _batched(info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
    (states,), _ = map_by_loop(lambda *each: (classify_blocks(*each),), info, in_dims, *arguments)
    return states, 0


_library = torch.library.Library("sdpa", "FRAGMENT")
_library.impl(classify_blocks, _on_any_device, "CompositeExplicitAutograd")
torch.library.register_fake(classify_blocks, _fake, lib=_library)
torch.library.register_vmap(classify_blocks, _batched, lib=_library)
