"""Bad input raises a RuntimeError that names the argument, and leaves a cache as it was."""

import pytest
import torch
from torch.autograd import forward_ad

import sdpa
from sdpa import flash_attn
from tests.support.compare import randn
from tests.support.sequence_oracle import int32


def ones(*shape):
    return torch.ones(shape)


def tables(*shape):
    return {"rotary_cos": ones(*shape), "rotary_sin": ones(*shape)}


def case_id(value):
    return value if isinstance(value, str) else "+".join(value)


# Changes to a good call with 2 sequences, 2 new tokens and caches of shape (3, 6, 2, 8).
BAD_READS = [
    ({"q": ones(2, 4, 8)}, r"q must be a tensor of shape \(batch, length, heads, dim\)"),
    ({"cache_seqlens": 2**40}, "cache_seqlens must fit an int32"),
    ({"q": ones(2, 2, 3, 8)}, "head counts"),
    ({"q": ones(2, 2, 1, 8)}, "head counts"),
    ({"q": ones(2, 2, 1, 8), "cache_seqlens": None}, "head counts"),
    ({"q": ones(2, 2, 4, 6)}, "same last dimension"),
    ({"q": ones(2, 2, 4, 8).half()}, "share a dtype"),
    ({"q": ones(2, 2, 4, 8).to("meta")}, "meta"),
    ({"v_cache": ones(3, 5, 2, 8)}, "same length"),
    ({"v_cache": ones(1, 6, 2, 8)}, "v_cache must have an entry for each of 2 sequences, got 1"),
    ({"cache_seqlens": int32([0, 7])}, r"cache_seqlens.*capacity.* 6"),
    ({"cache_seqlens": 7}, r"cache_seqlens.*capacity.* 6"),
    ({"cache_seqlens": int32([0, -1])}, r"cache_seqlens.*got -1"),
    ({"cache_seqlens": torch.tensor([0, 1])}, "cache_seqlens must be int32.*got torch.int64"),
    ({"cache_seqlens": int32([0, 1, 2])}, r"cache_seqlens must .* shape \(2\), got \(3,\)"),
    ({"cache_seqlens": [0, 1]}, "cache_seqlens must be a tensor.*got list"),
    ({"cache_batch_idx": int32([0, 3])}, r"cache_batch_idx.*3 entries, got 3"),
    ({"cache_batch_idx": int32([0, -1])}, r"cache_batch_idx.*got -1"),
    ({"cache_leftpad": int32([0, 5])}, r"cache_leftpad.*got 5"),
    ({"cache_leftpad": int32([0, -1])}, r"cache_leftpad.*got -1"),
    ({"block_table": int32([[0], [3]])}, r"block_table\[1, 0\].*3 pages, got 3"),
    ({"block_table": int32([[0, 0], [-1, 1]]), "cache_seqlens": 7}, r"block_table\[1, 0\].*got -1"),
    ({"block_table": int32([0, 1])}, "block_table must be a tensor of shape"),
    ({"block_table": ones(2, 1)}, "block_table must be int32"),
    ({"block_table": int32([[0], [1]]), "cache_batch_idx": int32([0, 1])}, "cache_batch_idx"),
    ({"window_size": (1, 2, 3)}, "window_size"),
    ({"window_size": (1.5, 0)}, "window_size"),
    ({"window_size": (2**63, 0)}, "window_size"),
    ({"softcap": float("nan")}, "softcap"),
    ({"softcap": "50"}, "softcap"),
    ({"softmax_scale": "1"}, "scale"),
    ({"alibi_slopes": ones(3)}, "alibi_slopes"),
    ({"num_splits": -1}, "num_splits"),
    ({"num_splits": 2**31}, "num_splits"),
    ({"num_splits": 1.5}, "num_splits"),
]
BAD_APPENDS = [
    ({"cache_seqlens": int32([0, 5])}, r"cache_seqlens\[1\] is 5, so appending 2 would exceed"),
    ({"block_table": int32([[0, 1], [2, 3]]), "cache_seqlens": 5}, r"block_table\[1, 1\]"),
    ({"cache_seqlens": None}, "cache_seqlens must say where"),
    ({"v": None}, "v must be a tensor"),
    ({"k": None}, "k must be a tensor"),
    ({"k": ones(1, 2, 2, 8), "v": ones(1, 2, 2, 8)}, "k must be a tensor of shape"),
    ({"v": ones(2, 1, 2, 8)}, "v must have shape"),
    ({"v": ones(2, 2, 2, 8).half()}, "v must have dtype float32, got float16"),
    ({"v": ones(2, 2, 2, 8).to("meta")}, "meta"),
    ({"rotary_cos": ones(6, 2)}, "rotary_sin must be a tensor"),
    (tables(6, 2) | {"rotary_sin": ones(6, 2).to("meta")}, "rotary_sin must .* on cpu"),
    (tables(6, 5), "rotary_cos must have at most"),
    (tables(2, 2), "rotary_cos has positions 0 to 1, but .* sequence 1 at 1 to 2"),
    (tables(3, 2) | {"q": ones(2, 3, 4, 8), "causal": True}, "sequence 1 at 1 to 3"),
    (tables(6, 2) | {"k": None, "v": None}, "need new k and v"),
]


def assert_rejected(changes, message):
    caches = randn(2, 3, 6, 2, 8)
    before = caches.clone()
    good = {"q": ones(2, 2, 4, 8), "k_cache": caches[0], "v_cache": caches[1]}
    good |= {"k": ones(2, 2, 2, 8), "v": ones(2, 2, 2, 8), "cache_seqlens": int32([0, 1])}
    with pytest.raises(RuntimeError, match=message):
        flash_attn.flash_attn_with_kvcache(**good | changes)
    assert torch.equal(caches, before)


@pytest.mark.parametrize(("changes", "message"), BAD_READS + BAD_APPENDS, ids=case_id)
def test_bad_append(changes, message):
    assert_rejected(changes, message)


@pytest.mark.parametrize(("changes", "message"), BAD_READS, ids=case_id)
def test_bad_read(changes, message):
    assert_rejected(changes | {"k": None, "v": None}, message)


@pytest.mark.parametrize("name", ["q", "k", "v", "rotary_cos"])
def test_a_tangent_is_refused_and_not_dropped(name):
    given = {"q": ones(2, 2, 4, 8), "k": ones(2, 2, 2, 8), "v": ones(2, 2, 2, 8)} | tables(6, 4)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(given[name], given[name])
        assert_rejected(given | {name: dual}, "have no tangent")

    def step(tensor):
        caches = dict(zip(("k_cache", "v_cache"), randn(2, 2, 6, 2, 8), strict=True))
        return flash_attn.flash_attn_with_kvcache(
            **caches | given | {name: tensor}, cache_seqlens=1
        )

    with pytest.raises(RuntimeError, match="have no tangent"):
        torch.func.jvp(step, (given[name],), (given[name],))


def test_a_backend_refuses_before_the_append():
    with sdpa.backend("torch"):
        assert_rejected({}, "forced backend cannot")


PAGES = {"k": ones(3, 2, 2, 8), "v": ones(3, 2, 2, 8)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cu_seqlens_q": int32([0, 4, 3])}, "cu_seqlens_q must not decrease"),
        ({"cu_seqlens_k": int32([0, 4, 3])}, "cu_seqlens_k must not decrease"),
        ({"cu_seqlens_q": int32([0, 2, 6])}, "cu_seqlens_q must end within the 5"),
        ({"cu_seqlens_k": int32([0, 3, 6])}, "cu_seqlens_k must end within the 5"),
        ({"cu_seqlens_k": int32([-1, 2, 5])}, "cu_seqlens_k must not be negative"),
        ({"cu_seqlens_q": torch.tensor([0, 2, 5])}, "cu_seqlens_q must be .*int32.*int64"),
        ({"cu_seqlens_k": int32([0, 5])}, "cu_seqlens_k must .* length 3"),
        ({"cu_seqlens_q": int32([])}, "cu_seqlens_q"),
        ({"cu_seqlens_q": None}, "cu_seqlens_q"),
        ({"cu_seqlens_k": [0, 2, 5]}, "cu_seqlens_k"),
        ({"max_seqlen_q": 2}, "max_seqlen_q"),
        ({"max_seqlen_k": 2}, "max_seqlen_k"),
        ({"max_seqlen_k": 3.0}, "max_seqlen_k"),
        ({"q": ones(1, 5, 2, 8)}, r"q must be a tensor of shape \(total, heads, dim\)"),
        ({"block_table": int32([[0], [1]])}, r"k must be a tensor of shape \(pages, page"),
        (PAGES | {"block_table": int32([[0], [1]])}, "block_table has room for 2"),
        (PAGES | {"block_table": int32([[0, 0], [1, 3]])}, r"block_table\[1, 1\]"),
        ({"dropout_p": 1.5}, "dropout_p"),
    ],
    ids=case_id,
)
def test_bad_varlen(changes, message):
    good = dict.fromkeys("qkv", ones(5, 2, 8)) | {"max_seqlen_q": 3, "max_seqlen_k": 3}
    good |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], int32([0, 2, 5]))
    with pytest.raises(RuntimeError, match=message):
        flash_attn.flash_attn_varlen_func(**good | changes)


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        ("flash_attn_func", [(2, 5, 2, 8), (1, 5, 2, 8), (1, 5, 2, 8)], r"k must .* \(2, length"),
        ("flash_attn_func", [(2, 5, 1, 8), (2, 5, 2, 8), (2, 5, 2, 8)], "head counts"),
        ("flash_attn_kvpacked_func", [(2, 5, 2, 8), (2, 5, 3, 2, 8)], "kv must"),
        ("flash_attn_qkvpacked_func", [(2, 5, 2, 2, 8)], "qkv must"),
    ],
)
def test_bad_dense(function, shapes, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(flash_attn, function)(*(ones(*shape) for shape in shapes))


def test_compiled_code_checks_the_querys_positions_before_the_append():
    """Nothing orders the append after the query's rotation, and Inductor runs it first."""
    caches, new = randn(2, 1, 6, 2, 8), ones(1, 1, 2, 8)
    k_cache, v_cache = caches[0].clone(), caches[1].clone()
    step = torch.compile(flash_attn.flash_attn_with_kvcache, fullgraph=True)
    options = tables(3, 2) | {"cache_seqlens": int32([1]), "causal": True}
    with pytest.raises(RuntimeError, match="sequence 0 at 1 to 3"):
        step(ones(1, 3, 2, 8), k_cache, v_cache, new, new, **options)
    assert torch.equal(torch.stack([k_cache, v_cache]), caches)
