"""Dropout's seed, and the pattern of docs/ops.md in tensor code."""

import math

import torch
from torch import Tensor

from sdpa._core.problem import Problem

_WORD = 0xFFFFFFFF
_ROUNDS = 7
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_KEYS_PER_COUNTER = 8  # four words of two 16-bit draws

Counter = tuple[Tensor, Tensor, Tensor, Tensor]


def ensure_seed(problem: Problem) -> None:
    """Draws the seed as a tensor, so that compilers, CUDA graphs and checkpoints see the draw."""
    if problem.seed is None:
        problem.seed = torch.randint(2**62, (1,), device=problem.query.device)


def kept_weights(problem: Problem) -> Tensor:
    """Which of a dense problem's `(batch, heads, rows, keys)` weights survive."""
    assert problem.seed is not None
    batch, heads, rows, _ = problem.query.shape
    keys = problem.key.shape[2]

    def axis(first: int, count: int, dims_after: int) -> Tensor:
        indices = (torch.arange(count, device=problem.query.device) + first) & _WORD
        return indices.view(count, *[1] * dims_after)

    counter = (
        axis(problem.key_offset // _KEYS_PER_COUNTER, keys // _KEYS_PER_COUNTER + 2, 0),
        axis(problem.row_offset, rows, 1),
        axis(problem.head_offset, heads, 2),
        axis(problem.batch_offset, batch, 3),
    )
    threshold = math.floor(problem.dropout_p * 65536 + 0.5)
    words = philox(counter, problem.seed.reshape(()))
    kept = [(word >> shift) & 0xFFFF >= threshold for word in words for shift in (0, 16)]
    first_key = problem.key_offset % _KEYS_PER_COUNTER
    return torch.stack(kept, -1).flatten(-2).narrow(-1, first_key, keys)


def philox(counter: Counter, seed: Tensor, rounds: int = _ROUNDS) -> Counter:
    """Philox-4x32 on 32-bit words held in int64. A product wraps, which keeps all its 64 bits."""
    c0, c1, c2, c3 = counter
    key0, key1 = seed, seed >> 32
    for _ in range(rounds):
        product0, product1 = c0 * _MULTIPLIERS[0], c2 * _MULTIPLIERS[1]
        c0, c1 = ((product1 >> 32) ^ c1 ^ key0) & _WORD, product1 & _WORD
        c2, c3 = ((product0 >> 32) ^ c3 ^ key1) & _WORD, product0 & _WORD
        key0, key1 = (key0 & _WORD) + _KEY_STEPS[0], (key1 & _WORD) + _KEY_STEPS[1]
    return c0, c1, c2, c3
