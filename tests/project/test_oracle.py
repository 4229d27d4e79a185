"""The oracle and the comparison helpers, checked against sources outside this project."""

import math

import pytest
import torch
from torch.nn import functional

from tests.support import oracle
from tests.support.compare import F32, F64, assert_close, assert_lse_close, randn

ZEROS, ONES = (0,) * 6, (0xFFFFFFFF,) * 6
DIGITS_OF_PI = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0)


@pytest.mark.parametrize(
    ("rounds", "words", "want"),
    [  # The known-answer vectors published with Random123.
        (7, ZEROS, (0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48)),
        (7, ONES, (0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662)),
        (7, DIGITS_OF_PI, (0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A)),
        (10, ZEROS, (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        (10, ONES, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (10, DIGITS_OF_PI, (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)),
    ],
)
def test_philox_known_answers(rounds, words, want):
    assert tuple(map(int, oracle.philox(words[:4], words[4:], rounds))) == want


def test_dropout_reads_each_word_low_half_first():
    halves = torch.tensor([0xB709, 0x5F6F, 0x3F64, 0x0D89, 0x1F81, 0x4F12, 0x0A48, 0x4F73])
    for threshold in (*halves.tolist(), *(halves + 1).tolist()):
        keep = oracle.dropout_keep(0, (1, 1, 1, 8), threshold / 65536)
        assert torch.equal(keep.flatten(), halves >= threshold)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": -0.3}])
def test_agrees_with_pytorch(options):
    inputs = [randn(2, heads, length, 8, dtype=F64) for heads, length in ((6, 5), (2, 9), (2, 9))]
    want = functional.scaled_dot_product_attention(*inputs, enable_gqa=True, **options)
    assert_close(oracle.scaled_dot_product_attention(*inputs, **options), want)


def test_every_option_on_a_row_worked_by_hand():
    query = torch.tensor([[[2.0]]])
    key = torch.tensor([[[9.0], [1.0], [3.0]]])
    value = torch.tensor([[[1.0], [10.0], [100.0]]])
    out, lse = oracle.attention(
        query,
        key,
        value,
        mask=torch.tensor([0.0, 0.25, -1.0]),
        window=(1, None),
        scale=0.5,
        softcap=2.0,
        alibi_slopes=torch.tensor([0.5]),
        sinks=torch.tensor([1.0]),
        dropout_p=0.2,
        keep=torch.tensor([True, True, False]),
        return_lse=True,
    )
    middle, last = math.exp(2 * math.tanh(0.5) - 0.5 + 0.25), math.exp(2 * math.tanh(1.5) - 1)
    total = middle + last + math.e
    assert out.item() == pytest.approx(10 * middle / total / 0.8, rel=1e-12)
    assert lse.item() == pytest.approx(math.log(total), rel=1e-12)


@pytest.mark.parametrize("compare", [assert_close, assert_lse_close])
@pytest.mark.parametrize("got", [[1.001, 0], [math.nan, 0], [1, -math.inf], [1]])
def test_comparisons_reject(compare, got):
    with pytest.raises(AssertionError):
        compare(torch.tensor(got, dtype=F32), torch.tensor([1.0, 0.0]))
