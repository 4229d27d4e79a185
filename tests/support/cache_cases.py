"""Hard inputs, which every device's kernels for the KV cache must get right."""

import math

import torch

from tests.support.compare import randn

# One good sequence, then one bad. A cache is (4, 4, 1, 4), and two tokens are appended.
BAD_INDICES = [
    {"cache_seqlens": [0, -1]},
    {"cache_seqlens": [0, 3]},
    {"cache_seqlens": [0, 2**31 - 1]},
    {"cache_leftpad": [0, -1]},
    {"cache_leftpad": [0, 3]},
    {"cache_batch_idx": [0, -1]},
    {"cache_batch_idx": [0, 4]},
    {"block_table": [[0, -1], [4, 1]]},
    {"block_table": [[0, -1], [1, -1]], "cache_seqlens": [0, 3]},
    {"block_table": [[0, -1], [-1, 1]], "cache_seqlens": [0, 4]},
    {"block_table": [[0, -1], [1, 2]], "cache_seqlens": [0, 7]},
    {"block_table": [[0, -1], [1, 2]], "cache_seqlens": [0, 5]},  # Past the rotary tables.
]


def rows_that_test_rounding(byte, dtype):
    x = randn(2, 300, 3, 70, dtype=dtype).mul(2.0 ** torch.randint(-20, 3, (70,))).to(dtype)
    # Under a scale of 1: every tie, and the numbers on either side of it.
    largest = torch.finfo(byte).max if byte.is_floating_point else 127
    steps = torch.arange(127, dtype=torch.uint8).view(byte).float()
    ties = (steps[1:] + steps[:-1]) / 2
    for row, near in enumerate(
        (ties, -ties, ties.nextafter(steps[1:]), ties.nextafter(steps[:-1]))
    ):
        x[0, row, :2, :63], x[0, row, :2, 63:] = near.view(2, 63), largest
    x[1, :4, 0] = torch.tensor([0, 1e-42, 1, 1])[:, None]
    x[1, 2:4, 0, 5] = torch.tensor([math.nan, -math.inf])
    return x
