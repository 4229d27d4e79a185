"""flash-attn's documented meaning: the float64 oracle, applied to one sequence at a time."""

import torch

from tests.support import oracle
from tests.support.compare import assert_close


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def offsets(lengths):
    return int32([0, *lengths]).cumsum(0, dtype=torch.int32)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def attend_one(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None
):
    """(length, heads, dim) tensors -> out (rows, heads, dim) and LSE (heads, rows)."""
    out, lse = oracle.attention(
        *(x.transpose(0, 1) for x in (q, k, v)),
        scale=softmax_scale,
        causal=causal,
        window=[None if side < 0 else side for side in window_size],
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        return_lse=True,
    )
    return out.transpose(0, 1), lse


def attend_each(qs, ks, vs, alibi_slopes=None, **options):
    """Sequences of sequences -> (outs, LSEs)."""
    slopes = [None] * len(qs) if alibi_slopes is None else alibi_slopes.expand(len(qs), -1)
    results = [
        attend_one(q, k, v, alibi_slopes=slope, **options)
        for q, k, v, slope in zip(qs, ks, vs, slopes, strict=True)
    ]
    return zip(*results, strict=True)


def attend_packed(q, k, v, rows, keys, **options):
    outs, lses = attend_each(q.split(rows), k.split(keys), v.split(keys), **options)
    return torch.cat(outs), torch.cat(lses, 1)


def rotate_one(x, cos, sin, positions, interleaved):
    """Rotates (length, heads, dim) as complex numbers; row `i` is at `positions[i]`."""
    pairs = torch.arange(cos.shape[1])
    real, imag = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    out = x.to(torch.float64, copy=True)
    turn = torch.complex(cos.double(), sin.double())[list(positions), None]
    turned = torch.complex(out[..., real], out[..., imag]) * turn
    out[..., real], out[..., imag] = turned.real, turned.imag
    return out.to(x.dtype)


def rotary_tables(length, pairs, dtype):
    angles = torch.rand(length, pairs, dtype=torch.float64) * 6.28
    return angles.cos().to(dtype), angles.sin().to(dtype)


def draw_options(rng, sequences, heads):
    """A random combination of the options that all flash-attn functions share."""
    slopes_shape = rng.choice([None, None, (heads,), (sequences, heads)])
    return {
        "softmax_scale": rng.choice([None, None, 0.2, -0.1]),
        "causal": rng.random() < 0.5,
        "window_size": (rng.choice([-1, -1, 0, 5, 70]), rng.choice([-1, -1, 0, 3, 40])),
        "softcap": rng.choice([0.0, 0.0, 1.5]),
        "alibi_slopes": None if slopes_shape is None else torch.rand(slopes_shape) * 0.3,
    }


def scatter_to_pages(rng, dense, used, page):
    """Moves slots `used[s]` (a range) of each dense cache's entry `s` into shuffled pages.

    Returns the pools and their table. Unused slots are NaN, and unused table entries are invalid.
    """
    sequences, width = len(used), -(-dense[0].shape[1] // page)
    free = rng.sample(range(sequences * width + 2), sequences * width)
    pools = [x.new_full((len(free) + 2, page, *x.shape[2:]), torch.nan) for x in dense]
    table = torch.full((sequences, width), rng.choice([-1, 10**6]), dtype=torch.int32)
    for sequence, slots in enumerate(used):
        for column in {slot // page for slot in slots}:
            table[sequence, column] = free.pop()
        slots = torch.tensor(slots, dtype=torch.long)
        for pool, x in zip(pools, dense, strict=True):
            pool[table[sequence, slots // page], slots % page] = x[sequence, slots]
    return pools, table


def assert_same_gradients(out, expected, inputs):
    grad = torch.randn_like(out)
    got = torch.autograd.grad(out, inputs, grad)
    want = torch.autograd.grad(expected, inputs, grad.double())
    for index, pair in enumerate(zip(got, want, strict=True)):
        assert_close(*pair, label=f"gradient {index}")
