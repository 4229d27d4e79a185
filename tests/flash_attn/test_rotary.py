"""`layers.rotary`, against rotations of complex numbers."""

import numpy as np
import pytest
import torch

from sdpa.flash_attn.layers.rotary import (
    RotaryEmbedding,
    apply_rotary_emb,
    apply_rotary_emb_torch,
    rotate_half,
)
from tests.support.compare import BF16, DTYPES, F32, F64, assert_close, leaf, randn
from tests.support.sequence_oracle import (
    assert_same_gradients,
    int32,
    offsets,
    rotary_tables,
    rotate_one,
)

either_pairing = pytest.mark.parametrize("interleaved", [False, True])
any_start = pytest.mark.parametrize(
    ("given", "firsts"),
    [
        (0, [0] * 3),
        (np.int64(4), [4] * 3),
        (torch.tensor(2), [2] * 3),
        (int32([5, 0, 3]), [5, 0, 3]),
    ],
)


def rotated(sequences, tables, firsts, interleaved=False):
    return [
        rotate_one(x.double(), *tables, range(first, first + len(x)), interleaved)
        for x, first in zip(sequences, firsts, strict=True)
    ]


@either_pairing
@any_start
@pytest.mark.parametrize(("dtype", "pairs"), [*zip(DTYPES, (4, 3, 1, 2), strict=True)])
@pytest.mark.parametrize("inplace", [False, True])
def test_a_batch(interleaved, given, firsts, dtype, pairs, inplace):
    x, tables = leaf(randn(3, 7, 2, 8), dtype), rotary_tables(12, pairs, dtype)
    before, want = x.detach().clone(), torch.stack(rotated(x, tables, firsts, interleaved))
    out = apply_rotary_emb(x, *tables, interleaved, inplace, given)
    assert out.dtype == dtype and torch.equal(x, out if inplace else before)
    assert_close(out, want)
    assert_same_gradients(out, want, [x])


@either_pairing
@any_start
@pytest.mark.parametrize("lengths", [[4, 0, 7], [0, 7, 0]])
def test_packed_sequences(interleaved, given, firsts, lengths):
    x, tables = leaf(randn(sum(lengths), 2, 9)), rotary_tables(12, 4, F32)
    out = apply_rotary_emb(x, *tables, interleaved, False, given, offsets(lengths), 7)
    want = torch.cat(rotated(x.split(lengths), tables, firsts, interleaved))
    assert_close(out, want)
    assert_same_gradients(out, want, [x])


def test_tokens_past_the_last_offset_need_no_positions():
    x, tables = randn(30, 2, 8), rotary_tables(4, 4, F32)
    out = apply_rotary_emb(x, *tables, cu_seqlens=offsets([4]))
    assert_close(out[:4], rotated([x[:4]], tables, [0])[0])


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("backend", [None, pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_views_of_one_tensor_turn_in_place(trains, backend):
    def rotate_both(source):
        both = source * 1
        return both, [apply_rotary_emb(each, *tables, inplace=True) for each in both.unbind()]

    source, tables = randn(2, 1, 5, 2, 8).requires_grad_(trains), rotary_tables(5, 4, F32)
    call = torch.compile(rotate_both, backend=backend, fullgraph=True) if backend else rotate_both
    both, outs = call(source)
    want = torch.stack(rotated(source[:, 0], tables, [0, 0]))
    assert_close(both[:, 0], want)
    assert_close(torch.cat(outs), want)
    if trains:
        assert_same_gradients(torch.cat(outs), want, [source])


def test_derivatives_of_any_kind():
    x, tables = leaf(randn(1, 3, 1, 5, dtype=F64)), rotary_tables(3, 2, F64)
    assert torch.autograd.gradcheck(apply_rotary_emb, (x, *tables), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(apply_rotary_emb, (x, *tables))


@either_pairing
def test_the_plain_helpers(interleaved):
    x, (cos, sin) = randn(2, 3, 2, 8), rotary_tables(6, 4, F32)
    out = apply_rotary_emb_torch(x, cos.view(2, 3, 4), sin.view(2, 3, 4), interleaved)
    assert_close(out, torch.stack(rotated(x, (cos, sin), [0, 3], interleaved)))
    right_angle = torch.zeros(3, 4), torch.ones(3, 4)
    want = torch.stack(rotated(x, right_angle, [0, 0], interleaved))
    assert_close(rotate_half(x, interleaved), want)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seqlen_offsets": 2}, "positions 0 to 5, but x is at 2 to 6"),
        ({"seqlen_offsets": int32([0, -1])}, "x is at -1 to 4"),
        ({"seqlen_offsets": int32([0])}, r"seqlen_offsets must .* \(2\)"),
        ({"seqlen_offsets": 1.0}, "seqlen_offsets must"),
        ({"cu_seqlens": offsets([5])}, r"x must .* \(total, heads, dim\)"),
        ({"sin": torch.ones(6, 3)}, r"sin must .* \(6, 4\)"),
        (dict.fromkeys(["cos", "sin"], torch.ones(6, 5)), "at most 4 columns, got 5"),
    ],
)
def test_bad_input_changes_nothing(changes, message):
    x, (cos, sin) = torch.ones(2, 5, 1, 8), rotary_tables(6, 4, F32)
    with pytest.raises(RuntimeError, match=message):
        apply_rotary_emb(x, **{"cos": cos, "sin": sin, "inplace": True} | changes)
    assert x.eq(1).all()


def exact_tables(length, dim, base, scale_base=None, sign=1):
    """RoFormer's angles, and XPos's scales around the middle position."""
    positions, columns = torch.arange(length, dtype=F64)[:, None], torch.arange(0.0, dim, 2)
    angles, scales = positions * base ** (-columns.double() / dim), 1
    if scale_base is not None:
        powers = sign * (positions - length // 2) / scale_base
        scales = ((columns + 0.4 * dim) / (1.4 * dim)) ** powers
    return angles.cos() * scales, angles.sin() * scales


@either_pairing
@any_start
@pytest.mark.parametrize("scale_base", [None, 8])
@pytest.mark.parametrize("form", ["qkv", "grouped", "kv"])
def test_the_module(interleaved, given, firsts, scale_base, form):
    module = RotaryEmbedding(6, 50, interleaved, scale_base)
    q, k, v = (leaf(randn(3, 7, heads, 8)) for heads in (2 if form == "qkv" else 4, 2, 2))
    options = {"seqlen_offset": given, "max_seqlen": None if len(set(firsts)) == 1 else 12}
    if form == "qkv":
        out = module(torch.stack([q, k, v], 2), **options).flatten(2, 3)
    elif form == "grouped":
        out = module(torch.cat([q, k, v], 2), **options, num_heads_q=4)
    else:
        out, kv = module(q.clone(), torch.stack([k, v], 2), **options)
        out = torch.cat([out, kv.flatten(2, 3)], 2)
    turned = [
        rotated(x, exact_tables(7 + max(firsts), 6, 50, scale_base, sign), firsts, interleaved)
        for x, sign in ((q, 1), (k, -1))
    ]
    want = torch.cat([*map(torch.stack, turned), v], 2)
    assert_close(out, want)
    assert_same_gradients(out, want, [q, k, v])


def test_the_modules_tables_follow_its_use():
    module = RotaryEmbedding(8, pos_idx_in_fp32=True).to(BF16)
    assert not module.state_dict()
    with pytest.raises(RuntimeError, match="max_seqlen must be given"):
        module(randn(1, 2, 3, 1, 8), seqlen_offset=int32([1]))
    for dtype, first in ((BF16, 0), (BF16, 300), (F32, 5)):
        qkv = leaf(randn(1, 2, 3, 1, 8), dtype)
        with torch.inference_mode():
            module(qkv.clone(), seqlen_offset=first)
        out = module(qkv.clone(), seqlen_offset=first)[0, :, 0]
        (want,) = rotated(qkv[:, :, 0], exact_tables(302, 8, 10000), [first])
        assert_close(out, want)
        assert_same_gradients(out, want, [qkv])
