"""Jagged nested tensors reach the packed kernel, directly and under `activate()`."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as stock
from torch.utils.checkpoint import checkpoint

import sdpa
from sdpa._core.jagged import pack
from sdpa._core.problem import Problem
from tests.support import oracle
from tests.support.compare import BF16, F32, assert_close, assert_lse_close, leaf, randn
from tests.support.sequence_oracle import assert_same_gradients, offsets
from tests.support.spying import FORWARD, names, operator_calls

ROWS, KEYS = [5, 0, 70, 1], [9, 3, 40, 0]


def routed(*arguments, **options):
    with sdpa.activate():
        return stock(*arguments, **options)


either_way = pytest.mark.parametrize("attend", [sdpa.scaled_dot_product_attention, routed])


class Batch:
    """A leaf, and its sequences as `(heads, length, dim)` parts and as one jagged tensor."""

    def __init__(self, lengths, heads=2, dim=8, form="packed", dtype=F32):
        starts, given = offsets(lengths).long(), {}
        if form == "holes":
            starts, given = (
                starts + 2 * torch.arange(1, len(starts) + 1),
                {"lengths": starts.diff()},
            )
        elif form == "cached":
            given = {"min_seqlen": min(lengths), "max_seqlen": max(lengths)}
        elif form == "int32":
            starts = starts.int()
        self.spans = [slice(at, at + n) for at, n in zip(starts.tolist(), lengths, strict=False)]
        tokens = torch.full((int(starts[-1]), heads, dim), torch.nan, dtype=dtype)
        for span in self.spans:
            tokens[span] = torch.randn_like(tokens[span])
        nest = partial(torch.nested.nested_tensor_from_jagged, offsets=starts, **given)
        if form == "heads first":
            self.leaf = leaf(tokens.transpose(0, 1).contiguous())
            self.parts, self.jagged = self.cut(self.leaf), nest(self.leaf, jagged_dim=2)
        else:
            self.leaf = leaf(tokens)
            self.parts = self.cut(self.leaf.transpose(0, 1))
            self.jagged = nest(self.leaf).transpose(1, 2)

    def cut(self, values):
        return [values[:, span] for span in self.spans]


def assert_attends(out, batches, dtype=None, **options):
    assert out.shape[:3] == batches[0].jagged.shape[:3]
    assert_values_attend(out.values(), batches, dtype, **options)


def assert_values_attend(values, batches, dtype=None, **options):
    assert values.transpose(0, 1).is_contiguous()
    sequences = zip(*[each.parts for each in batches], strict=True)
    want = torch.cat([oracle.attention(*parts, **options) for parts in sequences], 1)
    got = torch.cat(batches[0].cut(values), 1)
    assert_close(got, want, dtype)
    if dtype is None:
        assert_same_gradients(got, want, [each.leaf for each in batches])


@either_way
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("form", ["packed", "cached", "int32", "heads first", "holes"])
def test_other_lengths_grouped_heads_and_another_value_dim(on_cpu, attend, causal, form):
    batches = Batch(ROWS, 4, 8, form), Batch(KEYS, 2, 8, form), Batch(KEYS, 2, 5, form)
    inputs = [each.jagged for each in batches]
    out = attend(*inputs, is_causal=causal, scale=0.3, enable_gqa=True)
    assert_attends(out, batches, causal=causal, align="top_left", scale=0.3)


@either_way
def test_self_attention_runs_the_kernel_unforced(attend):
    batch = Batch(ROWS)
    with operator_calls() as calls:
        out = attend(query=batch.jagged, key=batch.jagged, value=batch.jagged, is_causal=True)
    assert FORWARD in names(calls)
    merged = (out + batch.jagged).transpose(1, 2).flatten(2)
    assert merged.values().shape == (sum(ROWS), 16)
    assert_attends(out, [batch] * 3, causal=True)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_our_own_options(backend):
    batches = Batch(ROWS, form="holes"), Batch(KEYS), Batch(KEYS, form="holes")
    options = {"window": (20, 2), "softcap": 2.0, "sinks": randn(2), "alibi_slopes": torch.rand(2)}
    with sdpa.backend(backend):
        out, lse = sdpa.attention(*[each.jagged for each in batches], **options, return_lse=True)
    for got, *parts in zip(lse.unbind(), *[each.parts for each in batches], strict=True):
        assert_lse_close(got, oracle.attention(*parts, **options, return_lse=True)[1])
    assert_attends(out, batches, **options)


@either_way
def test_three_dimensions_are_one_head(on_cpu, attend):
    parts = [randn(length, 8) for length in (3, 6)]
    x = torch.nested.nested_tensor(parts, layout=torch.jagged)
    for got, part in zip(attend(x, x, x, is_causal=True).unbind(), parts, strict=True):
        assert_close(got, oracle.attention(part[None], part[None], part[None], causal=True)[0])


@either_way
def test_autocast(on_cpu, attend):
    batches = Batch(ROWS), Batch(KEYS, dtype=BF16), Batch(KEYS)
    with torch.autocast("cpu"):
        out = attend(*[each.jagged for each in batches])
    assert out.dtype == BF16
    assert_attends(out, batches, BF16)


@either_way
def test_dropout_has_the_packed_calls_pattern(on_cpu, attend):
    batch, starts = Batch(ROWS), offsets(ROWS)
    torch.manual_seed(1)
    got = attend(*[batch.jagged] * 3, dropout_p=0.4).values().transpose(0, 1)
    torch.manual_seed(1)
    want = sdpa.flash_attn.flash_attn_varlen_func(*[batch.leaf] * 3, starts, starts, 70, 70, 0.4)
    assert_close(got, want)
    assert_same_gradients(got, want, [batch.leaf])


def test_sequences_may_share_keys_but_not_queries(on_cpu):
    query, tokens = Batch([2, 4]), randn(5, 2, 8)
    starts, lengths = torch.tensor([0, 0, 5]), torch.tensor([3, 5])
    shared = torch.nested.nested_tensor_from_jagged(tokens, starts, lengths).transpose(1, 2)
    out = sdpa.attention(query.jagged, shared, shared)
    for got, part, length in zip(out.unbind(), query.parts, (3, 5), strict=True):
        keys = tokens[:length].transpose(0, 1)
        assert_close(got, oracle.attention(part, keys, keys))
    with pytest.raises(RuntimeError, match="must not overlap"):
        sdpa.attention(shared, shared, shared)


def test_bad_input_is_named():
    query, key, value = (Batch(lengths).jagged for lengths in ([2, 4], [3, 5], [5, 3]))
    with pytest.raises(RuntimeError, match=r"same lengths, got \[3, 5\] and \[5, 3\]"):
        sdpa.attention(query, key, value)
    with pytest.raises(RuntimeError, match="without enable_gqa"):
        sdpa.scaled_dot_product_attention(Batch([2, 4], heads=4).jagged, key, key)


def test_a_gpus_grid_gets_the_longest_lengths():
    query, key = Batch(ROWS).jagged, Batch(KEYS, form="holes").jagged
    packed = pack(Problem(query, key, key)).problem
    assert (packed.max_rows, packed.max_keys) == (70, 40)
    elsewhere = Batch(ROWS, form="cached").jagged.to("meta")
    assert pack(Problem(elsewhere, elsewhere, elsewhere)).problem.max_rows == 70


@pytest.mark.parametrize(
    "leaving", [nullcontext, partial(sdpa_kernel, SDPBackend.MATH), partial(sdpa.backend, "torch")]
)
def test_pytorch_keeps_the_call_when_told_to(leaving):
    batch = Batch([5, 9])
    sdpa.activate()
    sdpa.deactivate()
    with leaving(), operator_calls() as calls:
        out = (stock if leaving is nullcontext else routed)(*[batch.jagged] * 3)
    assert FORWARD not in names(calls)
    assert_attends(out, [batch] * 3)


def test_what_cannot_be_packed_stays_with_pytorch():
    images = torch.nested.nested_tensor([randn(n, 6, 8) for n in (2, 3)], layout=torch.jagged)
    strided = torch.nested.as_nested_tensor([randn(2, n, 8) for n in (4, 7)])
    for x in (images, strided):
        assert sdpa.explain(x, x, x).backend == "torch"
        for got, part in zip(routed(x, x, x).unbind(), x.unbind(), strict=True):
            assert_close(got, oracle.attention(part, part, part))
    x = Batch([3, 3]).jagged
    with pytest.raises(ValueError, match="Masks are not yet supported"):
        routed(x, x, x, torch.zeros(3, 3))


def test_a_checkpoint_is_recomputed_after_the_block():
    batch = Batch(ROWS)
    with sdpa.activate():
        out = checkpoint(
            lambda x: stock(x, x, x, is_causal=True), batch.jagged, use_reentrant=False
        )
    assert_attends(out, [batch] * 3, causal=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "attend", [sdpa.scaled_dot_product_attention, stock], ids=["ours", "routed"]
)
@pytest.mark.parametrize(
    ("form", "backend"), [("packed", "inductor"), ("cached", "aot_eager"), ("holes", "aot_eager")]
)
def test_compiled(attend, form, backend):
    torch.compiler.reset()

    def call(*inputs):  # PyTorch cannot compile the gradient of a result with holes.
        return attend(*inputs, is_causal=True, enable_gqa=True).values()

    with sdpa.activate(), sdpa.backend("cpu"):
        compiled = torch.compile(call, backend=backend, fullgraph=True)
        for rows, keys in ((ROWS, KEYS), ([30, 2, 2, 7], [4, 4, 90, 2])):
            batches = Batch(rows, 4, 8, form), Batch(keys, 2, 8, form), Batch(keys, 2, 8, form)
            out = compiled(*[each.jagged for each in batches])
            assert_values_attend(out, batches, causal=True, align="top_left")


@pytest.mark.slow
def test_a_compiled_layer_trains_as_it_does_eagerly():
    torch.compiler.reset()
    project = torch.nn.Linear(16, 48)

    def layer(x):
        inputs = [each.unflatten(-1, (2, 8)).transpose(1, 2) for each in project(x).chunk(3, -1)]
        return x + stock(*inputs, is_causal=True).transpose(1, 2).flatten(-2)

    with sdpa.activate(), sdpa.backend("cpu"):
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        for lengths in ((3, 7, 5), (9, 2, 2, 4)):
            x = torch.nested.nested_tensor([randn(n, 16) for n in lengths], layout=torch.jagged)
            got, want = compiled(x).values(), layer(x).values()
            assert_close(got, want)
            assert_same_gradients(got, want, [project.weight])
