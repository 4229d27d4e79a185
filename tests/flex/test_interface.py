"""`flex_attention` and `create_block_mask` take and give what PyTorch's do."""

import inspect
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention import flex_attention as theirs
from torch.nn.attention.experimental._paged_attention import PagedAttention

import sdpa
from sdpa._ops import blocks as block_operator
from sdpa.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from tests.support import oracle
from tests.support.compare import F64, assert_close, assert_lse_close, randn
from tests.support.distributed.checks import FORMS
from tests.support.flex import assert_alike, causal, exact, exact_scores, inputs, learned, weighted
from tests.support.flex_functions import LENGTH, MASKS, score_function
from tests.support.spying import peak_tensor_bytes


@pytest.fixture(params=["cpu", "reference"])
def either_backend(request):
    with sdpa.backend(request.param):
        yield


def assert_same_blocks(got, want):
    for ours, other in zip(got.as_tuple(), want.as_tuple(), strict=True):
        if isinstance(other, torch.Tensor):
            assert ours.dtype == other.dtype and torch.equal(ours, other)
        else:
            assert ours == other


@pytest.mark.parametrize("function", [flex_attention, create_block_mask])
def test_the_signatures_are_pytorchs(function):
    def parameters(function):
        return [
            (x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()
        ]

    assert parameters(function) == parameters(getattr(theirs, function.__name__))


@pytest.mark.parametrize("path", ["kernel", "program in strips", "function in strips"])
@pytest.mark.parametrize("name", MASKS)
def test_block_masks_equal_pytorchs(name, path, monkeypatch):
    mask_mod = plain = MASKS[name]()
    monkeypatch.setattr(block_operator, "_SCORES_IN_A_STRIP", 5000)
    if path == "program in strips":  # As on a GPU.
        in_strips = block_operator._on_any_device
        monkeypatch.setattr("sdpa.flex_attention._block_mask.classify_blocks", in_strips)
    if path == "function in strips":

        def mask_mod(b, h, i, j):
            return plain(b, h, torch.gcd(i, i), j)

    for sizes, options in (
        ((2, 2, LENGTH, LENGTH), {"BLOCK_SIZE": 8}),
        ((None, 2, 61, 47), {"BLOCK_SIZE": (7, 3)}),
        ((2, None, 1, 60), {}),
        ((1, 1, 50, LENGTH), {"BLOCK_SIZE": (1, 16), "separate_full_blocks": False}),
    ):
        got = create_block_mask(mask_mod, *sizes, "cpu", **options)
        assert_same_blocks(got, theirs.create_block_mask(mask_mod, *sizes, "cpu", **options))


def test_no_dense_mask_is_built():
    length = 1 << 14
    build = partial(create_block_mask, causal, None, None, length, length, "cpu")
    assert peak_tensor_bytes(build) < length * length / 100


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda b, h, i, j: i - j, 1, 1, 8, 8), "must return a boolean, got torch.int64"),
        ((lambda b, h, i, j: i.gcd(j), 1, 1, 8, 8), "must return a boolean, got torch.int64"),
        ((None, 1, 1, 8, 8), "mask_mod must be a function"),
        ((causal, 1, 1, -8, 8), "integers of at least 0"),
        ((causal, 1, 1, 8.0, 8), "integers of at least 0"),
        ((causal, 1, 1, 8, 8, "cpu", 0), "BLOCK_SIZE must be"),
        ((causal, 1, 1, 8, 8, "cpu", 4.0), "BLOCK_SIZE must be"),
        ((causal, 1, 1, 8, 8, "cpu", (4, 4, 4)), "BLOCK_SIZE must be"),
    ],
)
def test_create_block_mask_refuses_bad_input(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        create_block_mask(*arguments)


def test_tensors_of_one_number_serve_as_sizes_and_as_the_scale(on_cpu):
    sizes, qkv = torch.tensor([2, 1, 20, 20]), inputs()
    blocks = create_block_mask(causal, *sizes, "cpu")
    assert_same_blocks(blocks, theirs.create_block_mask(causal, *sizes.tolist(), "cpu"))
    want = flex_attention(*qkv, None, blocks, 0.25)
    assert torch.equal(flex_attention(*qkv, None, blocks, torch.tensor(0.25)), want)


def test_a_scale_of_zero_weighs_all_keys_alike(either_backend):
    query, key, value = inputs()
    want = value.mean(2, keepdim=True).expand_as(query)
    assert_close(flex_attention(query, key, value, scale=0.0), want)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("lead", [(), (1,), (1, 1), (2, 2)])
def test_listed_blocks_decide_and_full_ones_skip_the_function(lead, either_backend):
    lists = [1, 0, 2], [[2, 0, 0], [0, 0, 0], [2, 0, 1]], [1, 0, 0], [[1, 0, 0]] * 3
    lists = [int32(each).expand(*lead, *int32(each).shape) for each in lists]
    blocks = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=(4, 6), mask_mod=causal)
    states = torch.tensor([[0, 2, 1], [0, 0, 0], [1, 0, 1]])

    def meaning(b, h, i, j):
        return (states[i // 4, j // 6] == 2) | (states[i // 4, j // 6] == 1) & (i >= j)

    qkv = inputs(12, 18)
    assert_alike(flex_attention(*qkv, None, blocks), exact(*qkv, None, meaning), qkv)


def test_blocks_need_no_function(either_backend):
    qkv = inputs(8)
    blocks = BlockMask.from_kv_blocks(int32([[[1, 1]]]), int32([[[[1, 0], [0, 1]]]]), BLOCK_SIZE=4)
    want = exact(*qkv, None, lambda b, h, i, j: i // 4 != j // 4)
    assert_alike(flex_attention(*qkv, None, blocks), want, qkv)


def test_a_sliced_mask_decodes_once_it_has_a_function_again(either_backend):
    query, key, value = inputs(32)
    step = create_block_mask(causal, None, None, 32, 32, "cpu", 8)[:, :, 2]
    step.seq_lengths, position = (1, 32), torch.tensor(19)
    with pytest.raises(RuntimeError, match="sliced BlockMask"):
        flex_attention(query[:, :, 19:20], key, value, None, step)
    step.mask_mod = lambda b, h, i, j: causal(b, h, i + position, j)
    out = flex_attention(query[:, :, 19:20], key, value, None, step)
    assert_close(out, exact(query, key, value, None, causal)[:, :, 19:20])


@pytest.mark.parametrize("lead", [(None, None), (2, None), (None, 4), (2, 4), (3, 6)])
@pytest.mark.parametrize("key_batch", [1, 2])
def test_masks_and_keys_broadcast(lead, key_batch, either_backend):
    def mask_mod(b, h, i, j):
        return i + 5 * b * (lead[0] is not None) >= j + 3 * h * (lead[1] is not None)

    query, (_, key, value) = inputs(heads=4)[0], inputs(batch=key_batch, heads=2)
    blocks = create_block_mask(mask_mod, *lead, 20, 20, "cpu", 4)
    out = flex_attention(query, key, value, None, blocks, enable_gqa=True)
    assert_alike(out, exact(query, key, value, None, mask_mod), [query, key, value])


def test_pytorchs_paged_attention(on_cpu):
    query, key, value = (each.detach() for each in inputs(32))
    pages, caches = PagedAttention(10, 16, 2, "cpu"), torch.zeros(2, 1, 2, 160, 8)
    for length in (16, 32):
        for entry in (1, 0):
            pages.reserve(torch.tensor(entry), torch.tensor(length))
    pages.assign(torch.arange(2), torch.arange(32).expand(2, -1), key, value, *caches)
    blocks = pages.convert_logical_block_mask(create_block_mask(causal, 2, 1, 32, 32, "cpu", 16))
    score_mod, _ = score_function("alibi")
    out = flex_attention(query, *caches, pages.get_score_mod(score_mod), blocks)
    assert_close(out, exact(query, key, value, score_mod, causal))


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("key_batch", [1, 2])
def test_lse_and_max_scores(rows, key_batch, either_backend):
    def mask_mod(b, h, i, j):
        return i > j

    qkv = [inputs(rows)[0], *inputs(30, batch=key_batch)[1:]]
    score_mod, tensors = score_function("relative")
    attend = partial(flex_attention, *qkv, score_mod, create_block_mask(mask_mod, 1, 1, rows, 30))
    scores = exact_scores(*qkv[:2], score_mod, mask_mod)
    out, aux = attend(return_aux=AuxRequest(lse=True, max_scores=True))
    assert_close(out, weighted(scores, qkv[2]))
    assert_lse_close(aux.max_scores, scores.amax(-1))
    assert_lse_close(attend(return_lse=True)[1], scores.logsumexp(-1))
    assert not aux.max_scores.requires_grad
    assert attend(return_aux=AuxRequest())[1] == (None, None)
    only_max = attend(return_aux=AuxRequest(max_scores=True))[1]
    assert only_max.lse is None and torch.equal(only_max.max_scores, aux.max_scores)
    assert_alike(aux.lse[:, :, 1:], scores[:, :, 1:].logsumexp(-1), [*qkv, *tensors])


@pytest.mark.parametrize("step", [torch.sin, torch.special.erfc])
@pytest.mark.parametrize("empty", ["batch", "heads", "rows", "keys"])
def test_empty_sizes(empty, step):
    sizes = {"batch": 2, "heads": 2, "rows": 5, "keys": 7, empty: 0}
    batch, heads, rows, keys = sizes.values()
    qkv = [learned(batch, heads, length, 8) for length in (rows, keys, keys)]
    table = learned(keys)
    blocks = create_block_mask(causal, *sizes.values(), "cpu")
    out, aux = flex_attention(
        *qkv, lambda s, b, h, i, j: step(s) + table[j], blocks, return_aux=AuxRequest(True, True)
    )
    assert out.shape == qkv[0].shape and not out.any()
    assert aux.lse.shape == aux.max_scores.shape == out.shape[:3] and aux.lse.isneginf().all()
    grads = torch.autograd.grad(out.sum(), [*qkv, table], materialize_grads=True)
    assert not any(each.any() for each in grads)


def blocks_for(*sizes, device="cpu"):
    return create_block_mask(causal, *sizes, device)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: {"query": randn(2, 20, 8)}, RuntimeError, "4 dimensions"),
        (lambda: {"key": None}, RuntimeError, "key"),
        (lambda: {"query": randn(2, 4, 20, 8)}, ValueError, "enable_gqa"),
        (lambda: {"query": randn(2, 3, 20, 8), "enable_gqa": True}, ValueError, "multiple"),
        (lambda: {"query": randn(2, 2, 20, 8, dtype=F64)}, RuntimeError, "dtype"),
        (lambda: {"return_lse": True, "return_aux": AuxRequest()}, ValueError, "both"),
        (lambda: {"block_mask": torch.ones(20, 20)}, RuntimeError, "must be a BlockMask"),
        (lambda: {"block_mask": blocks_for(1, 1, 20, 30)}, RuntimeError, "made for 20 rows and 30"),
        (lambda: {"block_mask": blocks_for(1, 0, 20, 20)}, RuntimeError, "must have shape"),
        (lambda: {"block_mask": blocks_for(1, 1, 20, 20, device="meta")}, RuntimeError, "meta"),
    ],
)
def test_flex_attention_refuses_bad_input(change, error, message):
    arguments = dict(zip(("query", "key", "value"), inputs(), strict=True))
    with pytest.raises(error, match=message):
        flex_attention(**arguments | change())


def test_attention_combines_functions_with_its_other_options(either_backend):
    qkv, (score_mod, tensors) = inputs(20, 30, heads=4, key_heads=2), score_function("temperature")
    bias, sinks, slopes = learned(20, 30), learned(4), torch.rand(4)
    mask_mod, distance = MASKS["dilated"](), torch.arange(10, 30)[:, None] - torch.arange(30)
    blocks = create_block_mask(mask_mod, None, None, 20, 30, "cpu", 8)
    with torch.random.fork_rng():
        keep = oracle.dropout_keep(torch.randint(2**62, (1,)), (2, 4, 20, 30), 0.25)
    out = sdpa.attention(
        *qkv, score_mod=score_mod, block_mask=blocks, mask=bias, window=(15, 2), softcap=2.0,
        alibi_slopes=slopes, sinks=sinks, dropout_p=0.25,
    )  # fmt: skip

    def in_order(s, b, h, i, j):
        s = score_mod(2 * (s / 2).tanh() - slopes[h] * distance[i, j].abs(), b, h, i, j)
        return torch.where(
            (distance[i, j] <= 15) & (distance[i, j] >= -2), s + bias[i, j], -math.inf
        )

    scores = exact_scores(*qkv[:2], in_order, mask_mod)
    weights = torch.cat([scores, sinks[:, None, None].expand(2, 4, 20, 1)], -1).softmax(-1)
    want = weights[..., :-1] * keep / 0.75 @ qkv[2].double().repeat_interleave(2, 1)
    assert_alike(out, want, [*qkv, *tensors, bias, sinks])


@pytest.mark.parametrize("lead", [(), (2,), (3, 2, 2)])
def test_attention_counts_the_batch_through_all_leading_dimensions(lead, either_backend):
    def score_mod(s, b, h, i, j):
        return s * (1 + b) - h * j / 4

    qkv = [learned(*lead, 9, 8) for _ in range(3)]
    want = exact(*[each.view(-1, *(lead or [1])[-1:], 9, 8) for each in qkv], score_mod)
    assert_alike(sdpa.attention(*qkv, score_mod=score_mod), want.view(qkv[0].shape), qkv)


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("form", [*FORMS, "sharded_decode"])
def test_distributed_calls_refuse_functions(form, one_rank):
    attend = getattr(sdpa.distributed, form)
    qkv = [each.detach() for each in inputs()]
    for option in ({"score_mod": lambda s, *_: s * 2}, {"block_mask": blocks_for(1, 1, 20, 20)}):
        with pytest.raises(RuntimeError, match="must be None across ranks"):
            attend(*qkv, **option)
