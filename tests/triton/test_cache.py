"""The cache's Triton kernels beside the CPU's operators, whose bits they must give."""

import copy
import random
import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from sdpa._kernels import cache as kernels
from sdpa._kernels import variants
from sdpa._ops import cache as any_device
from sdpa._ops.cache import APPEND, BAD_LENGTH, QUANTIZED_APPEND, ROTARY
from sdpa._ops.quantize import QUANTIZE
from sdpa.flash_attn import flash_attn_with_kvcache
from tests.support.cache_cases import BAD_INDICES, rows_that_test_rounding
from tests.support.compare import BF16, DTYPES, F16, F32, F64, randn
from tests.support.imagined_gpu import A10, A100, B200, H100, MI300X, T4
from tests.support.quantized import BYTES, bits, each_byte, uneven
from tests.support.sequence_oracle import int32, rotary_tables
from tests.support.spying import names, operator_calls
from tests.support.triton.cache import cache_in_triton
from tests.support.triton.compiler import compiled_for, counted_for
from tests.support.triton.interpreter import interpreted

DEVICES = ["cpu", *[pytest.param("cuda", marks=pytest.mark.gpu)] * torch.cuda.is_available()]


@contextmanager
def logged_launches():
    log, launch = [], variants.launch

    def logged(kernel, *arguments, **options):
        log.append(kernel.__name__)
        launch(kernel, *arguments, **options)

    with mock.patch.object(variants, "launch", logged):
        yield log


def moved(arguments, device):
    """Copies that keep their strides, and share memory as the originals do."""
    storages = {}

    def move(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = copy.deepcopy(storage).to(device=device)
        place = storages[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0, device=device).set_(*place)

    return {name: move(x) if torch.is_tensor(x) else x for name, x in arguments.items()}


@pytest.fixture(params=DEVICES)
def in_one_launch(request):
    """Calls an operator on copies. Gives its results, and the copies as it left them."""

    def call(operator, **arguments):
        arguments = moved(arguments, torch.device(request.param))
        if request.param == "cpu":
            with interpreted(), cache_in_triton(), logged_launches() as log:
                results = operator(**arguments)
        else:
            QUANTIZE(torch.ones(1, 1, 1, 1, device="cuda"), torch.int8)  # For the self-check.
            with logged_launches() as log:
                results = operator(**arguments)
        assert len(log) == 1
        return results, arguments

    return call


def assert_same_bits(got, want):
    if isinstance(want, torch.Tensor):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.itemsize == 1:
            got, want = bits(got), bits(want)
        torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0, equal_nan=True)
    elif isinstance(want, dict | tuple):
        for key in want if isinstance(want, dict) else range(len(want)):
            assert_same_bits(got[key], want[key])


def assert_like_the_cpu(in_one_launch, operator, **arguments):
    got = in_one_launch(operator, **arguments)
    assert_same_bits(got, (operator(**arguments), arguments))


def relaid(rng, tensor):
    """The same values: as they are, with a gap after each, or with two dimensions swapped."""
    way = rng.randrange(4)
    if way == 0:
        return torch.stack([tensor, tensor], -1)[..., 0]
    if way == 1 and tensor.dim() > 1:
        return tensor.transpose(-2, 0).contiguous().transpose(-2, 0)
    return tensor


def new_caches(byte, dtype, slots, key_shape, value_shape):
    caches = {}
    for side, shape in (("k", key_shape), ("v", value_shape)):
        caches[f"{side}_cache"] = randn(*slots, *shape, dtype=dtype).to(byte or dtype)
        if byte:
            caches[f"{side}_scales"] = randn(*slots, shape[0])
    return caches


@pytest.mark.parametrize("seed", range(36))
def test_append(in_one_launch, seed):
    rng = random.Random(seed)
    dtype, layout = DTYPES[seed % 4], ["basic", "indexed", "paged"][seed % 3]
    byte, sequences, tokens = [None, *BYTES][seed // 12], rng.randint(1, 3), rng.choice([1, 2, 23])
    page = rng.choice([1, 3, 16]) if layout == "paged" else 48
    shapes = [(rng.choice([1, 3]), rng.choice([7, 16, 80])) for _ in "kv"]
    entries = (sequences + 1) * 48 // page
    lengths = [rng.choice([48 - tokens, rng.randint(0, 48 - tokens)]) for _ in range(sequences)]
    arguments = new_caches(byte, dtype, (entries, page), *shapes) | {
        "k": uneven(randn(sequences, tokens, *shapes[0], dtype=dtype)),
        "v": uneven(randn(sequences, tokens, *shapes[1], dtype=dtype)),
        "cache_seqlens": int32(lengths),
    }
    table = torch.randperm(entries).int().view(sequences + 1, -1)[:sequences]
    arguments |= {"indexed": {"cache_batch_idx": table[:, 0]}, "paged": {"block_table": table}}.get(
        layout, {}
    )
    if rng.random() < 0.5:
        arguments["cache_leftpad"] = int32([rng.randint(0, n + tokens) for n in lengths])
    if rng.random() < 0.7:
        tables = rotary_tables(48, rng.choice([3, shapes[0][1] // 2]), rng.choice([dtype, F32]))
        arguments |= dict(zip(("rotary_cos", "rotary_sin"), tables, strict=True))
    arguments = {name: relaid(rng, tensor) for name, tensor in arguments.items()}
    operator = QUANTIZED_APPEND if byte else APPEND
    assert_like_the_cpu(in_one_launch, operator, **arguments, interleaved=rng.random() < 0.5)


def test_a_program_takes_several_tiles(in_one_launch, monkeypatch):
    monkeypatch.setattr(kernels, "_MOST_PROGRAMS", 2)
    x, (cos, sin) = randn(2, 110, 3, 8), rotary_tables(120, 4, F32)
    caches, lengths = new_caches(None, F32, (2, 120), (3, 8), (3, 8)), int32([0, 7])
    assert_like_the_cpu(in_one_launch, APPEND, **caches, k=x, v=-x, cache_seqlens=lengths)
    assert_like_the_cpu(
        in_one_launch, ROTARY, x=x, rotary_cos=cos, rotary_sin=sin, positions=lengths
    )
    assert_like_the_cpu(in_one_launch, QUANTIZE, x=x, dtype=torch.int8)


@pytest.mark.parametrize("byte", [None, *BYTES], ids=str)
@pytest.mark.parametrize(("first_column", "shares_scales"), [(0, True), (4, False)])
def test_a_latent_cache(in_one_launch, byte, first_column, shares_scales):
    caches = new_caches(byte, F16, (3, 4), (1, 12), (1, 12))
    columns, k = slice(first_column, first_column + 8), uneven(randn(1, 9, 1, 12, dtype=F16))
    caches["v_cache"] = caches["k_cache"][..., columns]
    if byte and shares_scales:
        caches["v_scales"] = caches["k_scales"]
    cos, sin = rotary_tables(12, 2, F32)
    assert_like_the_cpu(
        in_one_launch, QUANTIZED_APPEND if byte else APPEND, **caches, k=k, v=k[..., columns],
        cache_seqlens=int32([2]), block_table=int32([[2, 0, 1]]), rotary_cos=cos, rotary_sin=sin,
    )  # fmt: skip


LONG_TABLES = [[0] * 299, [1] * 299]
MORE_INDICES = [
    {"cache_seqlens": [0, 2], "query_positions": 5},
    {"block_table": [[0, -1, 0], [-1, -1, 1]], "cache_seqlens": [0, 9], "lookback": 4},
    {"block_table": [[0, *LONG_TABLES[0]], [*LONG_TABLES[1], 4]], "cache_seqlens": [0, 1198]},
]


@pytest.mark.parametrize("indices", [*BAD_INDICES, *MORE_INDICES], ids=lambda each: str(each)[:70])
def test_a_bad_index_writes_nothing(in_one_launch, indices):
    arguments = new_caches(torch.int8, F32, (4, 4), (1, 4), (1, 4))
    arguments |= {"k": randn(2, 2, 1, 4), "v": randn(2, 2, 1, 4), "cache_seqlens": int32([0, 0])}
    arguments |= {name: int32(x) if isinstance(x, list) else x for name, x in indices.items()}
    if indices not in MORE_INDICES[1:]:
        arguments |= {"rotary_cos": torch.ones(6, 1), "rotary_sin": torch.zeros(6, 1)}
    got = in_one_launch(QUANTIZED_APPEND, **arguments)
    assert got[0].tolist() == [2, BAD_LENGTH]
    assert_same_bits(got, (any_device.quantized_cache_append(**arguments), arguments))


@pytest.mark.parametrize("reason", [{"lookback": 3}, {"cache_leftpad": int32([8])}], ids=str)
def test_pages_that_attention_will_not_read_may_be_missing(in_one_launch, reason):
    arguments = new_caches(None, F32, (4, 4), (1, 4), (1, 4)) | reason
    arguments |= {"k": randn(1, 2, 1, 4), "v": randn(1, 2, 1, 4), "cache_seqlens": int32([9])}
    assert_like_the_cpu(in_one_launch, APPEND, **arguments, block_table=int32([[-1, 9, 2, -1]]))


@pytest.mark.parametrize("seed", range(8))
def test_rotary(in_one_launch, seed):
    rng, dtype = random.Random(seed), DTYPES[seed % 4]
    dim = rng.choice([7, 24, 128])
    cos, sin = rotary_tables(40, rng.choice([0, 3, dim // 2]), rng.choice([dtype, F32]))
    tensors = {"x": randn(2, 30, 3, dim, dtype=dtype), "rotary_cos": cos, "rotary_sin": sin}
    tensors = {
        name: relaid(rng, x) for name, x in (tensors | {"positions": int32([10, 1])}).items()
    }
    assert_like_the_cpu(
        in_one_launch, ROTARY, **tensors, interleaved=seed < 4, advance=seed % 3 > 0
    )


def test_rotary_gives_nan_outside_the_tables(in_one_launch):
    (cos, sin), positions = rotary_tables(5, 2, F32), int32([-1, 3, 4, 2**31 - 1])
    arguments = {"x": randn(4, 2, 1, 8, dtype=BF16), "rotary_cos": cos, "rotary_sin": sin}
    out, _ = in_one_launch(ROTARY, **arguments, positions=positions)
    assert out.isnan().all(3).flatten().tolist() == [1, 0, 0, 0, 0, 1, 1, 1]
    assert_same_bits(out, any_device.rotary(**arguments, positions=positions))


@each_byte
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_quantize(in_one_launch, byte, dtype):
    x = rows_that_test_rounding(byte, dtype)[:, :20].transpose(1, 2)
    assert_like_the_cpu(in_one_launch, QUANTIZE, x=x, dtype=byte)


def decode_step(byte=torch.float8_e4m3fn, dtype=BF16, dim=128, tokens=1, pages=4, length=0):
    (q, k), (cos, sin) = randn(2, 2, tokens, 2, dim, dtype=dtype), rotary_tables(99, dim // 2, F32)
    arguments = new_caches(byte, dtype, (2 * pages, 16), (2, dim), (2, dim))
    arguments |= {"k": k, "v": -k, "rotary_cos": cos, "rotary_sin": sin}
    table = torch.arange(2 * pages).int().view(2, pages)
    return q, arguments | {"cache_seqlens": int32([length] * 2), "block_table": table}


def test_a_decode_step_rotates_its_query_and_appends_with_no_other_work():
    q, arguments = decode_step(dim=16)
    with interpreted(), cache_in_triton(), logged_launches() as log:
        flash_attn_with_kvcache(q, **arguments)
        assert log == ["rotate_tokens", "append_tokens"]
        with mock.patch.object(variants, "launch"), operator_calls() as calls:
            QUANTIZED_APPEND(**arguments)
    allocating_or_viewing = {"aten::new_empty", "aten::empty", "aten::view"}
    assert names(calls) - allocating_or_viewing == {"sdpa::quantized_cache_append"}


@pytest.mark.parametrize(
    ("gpu", "state"), [(T4, {}), (A100, {"capturing": True})], ids=["old", "capturing"]
)
def test_torch_operations_serve_where_the_kernels_may_not(gpu, state):
    _, arguments = decode_step(dim=16)
    copies = moved(arguments, torch.device("cpu"))
    with interpreted(), cache_in_triton(gpu, trusted=False, **state), logged_launches() as log:
        ends = QUANTIZED_APPEND(**copies)
    assert not log
    assert_same_bits((ends, copies), (QUANTIZED_APPEND(**arguments), arguments))


@pytest.mark.parametrize("shape", [(0, 1, 1, 4), (2, 0, 1, 4), (2, 1, 0, 4), (2, 1, 1, 0)], ids=str)
def test_no_tokens(shape):
    caches, new = randn(2, 2, 4, *shape[2:]), randn(*shape)
    with interpreted(), cache_in_triton():
        ends = APPEND(*caches, new, new, int32([1, 1][: shape[0]]))
        assert QUANTIZE(new, torch.int8)[1].shape == shape[:3]
    assert ends.tolist() == [1 + shape[1]] * shape[0]


def test_the_self_check_passes_and_catches_a_faulty_kernel():
    x, real = randn(1, 2, 3, 8), kernels.append
    with interpreted(), cache_in_triton(trusted=False) as cache, logged_launches() as log:
        want = QUANTIZE(x, torch.int8)
        assert log == ["append_tokens", "quantize_tokens"]
        cache.faults.clear()
        faulty = mock.patch.object(kernels, "append", lambda c: real(c._replace(interleaved=False)))
        with faulty, pytest.warns(RuntimeWarning, match="KV caches failed its self-check"):
            assert_same_bits(QUANTIZE(x, torch.int8), want)
        assert log.count("quantize_tokens") == 1


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("gpu", "byte", "dtype", "dim"),
    [
        (A100, torch.float8_e4m3fn, BF16, 128),
        *(slow(gpu, torch.int8, F16, 576) for gpu in (A10, H100, B200, MI300X)),
        *(slow(gpu, None, dtype, 64) for gpu in (H100, MI300X) for dtype in (BF16, F32, F64)),
    ],
    ids=lambda each: getattr(each, "architecture", str(each)),
)
def test_the_kernels_compile_and_move_whole_vectors(gpu, byte, dtype, dim):
    q, arguments = decode_step(byte, dtype, dim)
    tables = arguments["rotary_cos"], arguments["rotary_sin"]
    with compiled_for(gpu) as compiled, cache_in_triton(gpu):
        (QUANTIZED_APPEND if byte else APPEND)(**arguments)
        ROTARY(q, *tables, arguments["cache_seqlens"], False)
        QUANTIZE(q, byte or torch.int8)
    assert len(compiled) == 3
    for (kernel,) in compiled.values():
        if gpu.capability:
            assert re.search(r"ld\.global\.v[24]", kernel.asm["ptx"])
            assert "fma.rn" not in kernel.asm["ptx"]


def test_the_steps_of_a_generation_share_one_kernel():
    with counted_for(A100) as keys, cache_in_triton():
        for tokens, pages, length in ((1, 1, 0), (16, 5, 1), (7, 16, 16)):
            QUANTIZED_APPEND(**decode_step(tokens=tokens, pages=pages, length=length)[1])
    assert len(keys["append_tokens"]) == 1
