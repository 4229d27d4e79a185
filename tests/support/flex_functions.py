"""Masks and score functions of the kinds that people write, for 2 x 2 heads of 64 x 64 scores.

Each maker draws the tensors that its function captures. A score function's maker is given `learn`,
which draws a tensor that requires grad.
"""

import math

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

from tests.support.flex import causal, learned

LENGTH, SIDE = 64, 8
STARTS = torch.tensor([0, 9, 40, LENGTH], dtype=torch.int32)
DOCUMENT = torch.repeat_interleave(STARTS.diff())


def _near(centre, other, reach=1):
    return (centre.clamp(reach, SIDE - 1 - reach) - other).abs() <= reach


def _neighbourhood(place):
    def mask_mod(b, h, i, j):
        (y, x), (key_y, key_x) = place(i), place(j)
        return _near(y, key_y) & _near(x, key_x)

    return lambda: mask_mod


def _in_tiles(index):
    tile, inside = index // 16, index % 16
    return tile // 2 * 4 + inside // 4, tile % 2 * 4 + inside % 4


def _on_z_curve(index):
    return [sum((index >> 2 * bit + odd & 1) << bit for bit in range(3)) for odd in (0, 1)]


def _within_documents():
    def mask_mod(b, h, i, j):
        own = DOCUMENT[i]
        return (own == DOCUMENT[j]) & causal(b, h, i - STARTS[own], j - STARTS[DOCUMENT[j]])

    return mask_mod


def _shared_prefix():
    parent = torch.tensor([0, 0, 1])

    def mask_mod(b, h, i, j):
        prefix = parent[DOCUMENT[i]]
        in_prefix = (STARTS[prefix] <= j) & (j < STARTS[prefix + 1])
        return (j <= i) & (in_prefix | (j >= STARTS[DOCUMENT[i]]))

    return mask_mod


def _text_to_images():
    spans = torch.tensor([[0, 20], [15, 50]])

    def mask_mod(b, h, i, j):
        first, end = spans[j // 32]
        return (first <= i) & (i < end)

    return mask_mod


def _chosen_tiles():
    chosen = torch.rand(2, 2, SIDE, SIDE).argsort()[..., :3]
    return lambda b, h, i, j: (chosen[b, h, i // SIDE] == (j // SIDE).unsqueeze(-1)).any(dim=-1)


def _speculation_tree():
    ancestors = torch.rand(LENGTH, 24) < 0.3
    return lambda b, h, i, j: (j < 40) | ancestors[i, (j - 40).clamp(min=0)]


def _padded_with_offset():
    is_token, offset = torch.rand(2, LENGTH) < 0.8, torch.tensor(5)

    def mask_mod(b, h, i, j):
        result = i.new_ones((), dtype=torch.bool)
        result = result & (j <= i + offset).to(result.device)
        return result & is_token[b, j]

    return mask_mod


def _searched():
    def mask_mod(b, h, i, j):
        same = torch.bucketize(i, STARTS, right=True) == torch.searchsorted(STARTS, j, side="right")
        return same | (j == STARTS).any()

    return mask_mod


MASKS = {
    "all": lambda: noop_mask,
    "causal": lambda: causal,
    "sliding window": lambda: and_masks(causal, lambda b, h, i, j: i - j <= 5 + 9 * h),
    "prefix": lambda: or_masks(causal, lambda b, h, i, j: j < STARTS[b + 1]),
    "dilated": lambda: lambda b, h, i, j: (torch.abs(i - j) <= 12) & ((i - j) % 3 == 0),
    "repeated": lambda: lambda b, h, i, j: (i // 20 == j // 20) & causal(b, h, i % 20, j % 20),
    "documents": _within_documents,
    "searched documents": _searched,
    "shared prefix": _shared_prefix,
    "text to images": _text_to_images,
    "neighbourhood": _neighbourhood(lambda index: (index // SIDE, index % SIDE)),
    "tiled neighbourhood": _neighbourhood(_in_tiles),
    "z-order neighbourhood": _neighbourhood(_on_z_curve),
    "sliding tiles": _neighbourhood(lambda index: (index // 16, index // 2 % SIDE)),
    "chosen tiles": _chosen_tiles,
    "speculation tree": _speculation_tree,
    "padding": _padded_with_offset,
}


def _bucketed_distance(learn):
    table = learn(12, 2)

    def score_mod(score, b, h, i, j):
        distance = (i - j).abs()
        far = 4 + (torch.log(distance.clamp(min=4) / 3.9) / math.log(16) * 7).long()
        return score + F.embedding(torch.where(distance < 4, distance, far), table)[h]

    return score_mod


def _graph_paths(learn):
    weights = learn(2, 3, 5)
    edges = torch.randint(5, (2, LENGTH, LENGTH, 3), dtype=torch.int32)
    hops = torch.randint(4, (2, LENGTH, LENGTH), dtype=torch.int32)

    def score_mod(score, b, h, i, j):
        total = 0.0
        for hop in range(3):
            weight = weights[:, hop][h, edges[b, i, j, hop]]
            total = total + torch.where(hops[b, i, j] > hop, weight, 0.0)
        return score + total / torch.clamp(hops[b, i, j], min=1)

    return score_mod


def _second_product(learn):
    queries, keys = learn(2, 2, LENGTH, 6), learn(2, 1, LENGTH, 6)
    return lambda s, b, h, i, j: s + 0.3 * torch.dot(queries[b, h, i], keys[b, h // 2, j])


def _with(*shape):
    """Makes a maker of a function whose first argument is a learned tensor."""

    def decorate(function):
        def make(learn):
            tensor = learn(*shape)
            return lambda s, b, h, i, j: function(tensor, s, b, h, i, j)

        return make

    return decorate


SCORES = {
    "alibi": lambda _: lambda s, b, h, i, j: s + (j - i) * torch.exp2(-(h + 1) * 8.0 / 2),
    "softcap": lambda _: lambda s, b, h, i, j: 3 * torch.tanh(s / 3),
    "activation": lambda _: lambda s, b, h, i, j: torch.log(F.gelu(s) + 1),
    "hiding": lambda _: lambda s, b, h, i, j: torch.where(i >= j, s, -math.inf),
    "temperature": _with()(lambda t, s, b, h, i, j: s * t.exp()),
    "relative": _with(2, 2 * LENGTH)(lambda t, s, b, h, i, j: s + t[h, i - j]),
    "dense bias": _with(2, 1, LENGTH, LENGTH)(lambda t, s, b, h, i, j: s + t[b][0][i][j]),
    "distance": _with(LENGTH, 3)(lambda t, s, b, h, i, j: s - (t[i] - t[j]).square().sum(-1)),
    "bucketed distance": _bucketed_distance,
    "graph paths": _graph_paths,
    "second product": _second_product,
}


def score_function(name):
    """The function, and the tensors that it learns."""
    tensors = []

    def learn(*shape):
        tensors.append(learned(*shape))
        return tensors[-1]

    return SCORES[name](learn), tensors


class ReversedGradient(torch.autograd.Function):
    """Its forward does nothing that a tracer could see."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return -grad


class StraightThroughRound(ReversedGradient):
    @staticmethod
    def forward(x):
        return (x * 4).round() / 4

    @staticmethod
    def backward(ctx, grad):
        return grad


def _without_grad(s, b, h, i, j):
    with torch.no_grad():
        factor = s.sigmoid()
    return s * factor


# With what `explain` names. Each has gradients that its forward alone would not give.
CUSTOM_GRADIENTS = {
    "reversed": (lambda s, b, h, i, j: ReversedGradient.apply(s), "autograd.Function"),
    "rounded": (lambda s, b, h, i, j: StraightThroughRound.apply(s), "autograd.Function"),
    "no_grad": (_without_grad, "no_grad"),
}
