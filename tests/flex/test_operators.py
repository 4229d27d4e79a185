"""The operators check a stored program before they run it, and go on reading format version 1."""

import random

import pytest
import torch

from sdpa._core.programs import format
from sdpa._core.programs.builder import Operands
from sdpa._core.programs.format import Op
from sdpa._core.programs.reading import read_program
from sdpa._core.programs.tracing import trace_mask, trace_score
from tests.support import oracle, random_functions
from tests.support.compare import F32, assert_close, randn

ops = torch.ops.sdpa
NO_BLOCKS = None, None, None, None, 1, 1
BOOL, INT64, FLOAT32 = range(3)


def forward(words, captures=(), integers=(), mask=(), blocks=NO_BLOCKS, **options):
    torch.manual_seed(1)
    inputs = randn(3, 2, 4, 5, 8)
    out = ops.flex_forward(words, mask, integers, list(captures), *blocks, *inputs, 0.5, **options)
    return out[0], inputs


def program(*instructions, result=None, fault=-1):
    words = [int(word) for each in instructions for word in (*each, 0, 0, 0)[:5]]
    return [1, len(instructions) - 1 if result is None else result, fault, *words]


def test_version_one_keeps_its_numbers():
    names = """SCORE BATCH HEAD ROW KEY GRAD CONSTANT INTEGER CAPTURE INDEX IN_RANGE LOAD ACCUMULATE
        CAST DETACH WHERE ADD SUB MUL MIN MAX ABS EQ LT LE AND OR XOR NOT FLOOR_DIV REMAINDER
        SHIFT_LEFT SHIFT_RIGHT DIV POW FMOD ATAN2 FLOOR ROUND SQRT EXP EXP2 EXPM1 LOG LOG2 LOG1P
        TANH SIGMOID ERF SIN COS"""
    assert [Op[name] for name in names.split()] == list(range(51))
    dtypes = "bool int64 float32 float64 float16 bfloat16 uint8 int8 int16 int32"
    assert format.DTYPES[:10] == tuple(getattr(torch, name) for name in dtypes.split())


def test_a_program_stored_in_version_one():
    """0.5 * score + table[key - integers[0]], as words."""
    words = [1, 9, -1]
    words += [0, 2, 0, 0, 0, 6, 2, 0x3FE0 << 48, 0, 0, 18, 2, 0, 1, 0, 4, 1, 0, 0, 0]
    words += [7, 1, 0, 0, 0, 17, 1, 3, 4, 0, 8, 2, 0, 0, 0, 9, 2, 6, 5, 0]
    words += [11, 2, 7, 0, 0, 16, 2, 2, 8, 0]
    table = randn(5)
    out, inputs = forward(words, [table], [2])
    assert_close(out, oracle.attention(*inputs, scale=0.25, mask=table.roll(2)))


SCORE, ROW, TABLE = (Op.SCORE, FLOAT32), (Op.ROW, INT64), (Op.CAPTURE, FLOAT32, 0)
MALFORMED = {
    "format version 2": [2, *program(SCORE)[1:]],
    "is cut short": program(SCORE)[:-1],
    "more than 32768 instructions": program(*[SCORE] * (format.MOST_INSTRUCTIONS + 1)),
    "result or a fault": program(SCORE, ROW),
    "a fault of the wrong type": program(SCORE, fault=0),
    "has a result": program(SCORE, result=1),
    "instruction 0": program((99, FLOAT32)),
    "instruction 1": program(SCORE, (Op.ADD, FLOAT32, 0, 1)),
    "instruction 2": program(SCORE, ROW, (Op.ADD, FLOAT32, 0, 1)),
    "at instruction 0": program((Op.CAPTURE, FLOAT32, 1)),
    "at instruction 1": program(TABLE, (Op.LOAD, FLOAT32, 0)),
    "at instruction 3": program(TABLE, ROW, (Op.INDEX, FLOAT32, 0, 1), (Op.INDEX, FLOAT32, 2, 1)),
    "at instruction 4": program(
        SCORE, TABLE, ROW, (Op.INDEX, FLOAT32, 1, 2), (Op.ACCUMULATE, FLOAT32, 3, 0), result=0
    ),
}


@pytest.mark.parametrize("complaint", MALFORMED)
def test_both_readers_name_what_is_wrong(complaint):
    words, captures = MALFORMED[complaint], [randn(5)]
    with pytest.raises(RuntimeError, match=f"score_program .*{complaint}"):
        forward(words, captures)
    with pytest.raises(RuntimeError, match=f"score_program .*{complaint}"):
        read_program(words, "score", F32, [], captures)


def test_the_longest_program_runs():
    steps = [(Op.ABS, FLOAT32, at) for at in range(format.MOST_INSTRUCTIONS - 1)]
    out, (query, key, value) = forward(program(SCORE, *steps))
    assert_close(out, (0.5 * query @ key.mT).abs().softmax(-1) @ value)


def complaint_of(call):
    try:
        call()
    except RuntimeError as error:
        return None if "out of range" in str(error) else str(error).removeprefix("sdpa: ")
    return None


@pytest.mark.parametrize("seed", range(20))
def test_both_readers_agree_on_damaged_programs(seed):
    rng, operands = random.Random(seed), Operands(torch.device("cpu"))
    source = random_functions.sources(seed)[0]
    function = random_functions.function(source, random_functions.captures(2, 4, 5, 5, F32))
    sound, complaints = trace_score(function, F32, operands), set()
    for _ in range(100):
        words = list(sound)
        words[rng.randrange(len(words))] = rng.choice(
            [-1, 2**63 - 1, *range(12), rng.randrange(60)]
        )
        in_kernel = complaint_of(lambda words=words: forward(words, operands.captures))
        assert in_kernel == complaint_of(
            lambda words=words: read_program(words, "score", F32, [], operands.captures)
        )
        complaints.add(in_kernel)
    assert None in complaints and len(complaints) > 2


def int32(*shape, fill=0):
    return torch.full(shape, fill, dtype=torch.int32)


@pytest.mark.parametrize(
    ("blocks", "complaint"),
    [
        (
            (int32(1, 1, 1, fill=2), int32(1, 1, 1, 1), None, None, 8, 8),
            "counts from 0 to 1, got 2",
        ),
        ((int32(1, 1, 1, fill=1), int32(1, 1, 1, 1, fill=-1), None, None, 8, 8), "at least 0"),
        ((int32(1, 1, 1), int32(1, 1, 1, 1), None, None, 4, 8), "kv_num_blocks must have shape"),
        ((int32(3, 1, 1), int32(3, 1, 1, 1), None, None, 8, 8), "kv_num_blocks must have shape"),
        ((int32(1, 1, 2), int32(1, 1, 1, 1), None, None, 8, 8), "kv_indices must have shape"),
        ((int32(1, 1, 1).long(), int32(1, 1, 1, 1), None, None, 8, 8), "must have dtype int32"),
        ((int32(1, 1, 1), int32(1, 1, 1, 1), int32(1, 1, 1), None, 8, 8), "given together"),
        ((int32(1, 1, 1), int32(1, 1, 1, 1), None, None, 0, 8), "block_rows must be between"),
        (NO_BLOCKS, "given together"),
    ],
)
def test_bad_block_lists(blocks, complaint):
    mask = trace_mask(lambda b, h, i, j: i >= j, Operands(torch.device("cpu")))
    with pytest.raises(RuntimeError, match=complaint):
        forward([], mask=mask, blocks=blocks)


def test_bad_captures_and_options():
    freed = randn(5)
    freed.untyped_storage().resize_(0)
    for captures, complaint in (
        ([freed], "needs a storage of 20 bytes"),
        ([randn(2).cfloat()], "no program reads a capture of complex"),
        ([randn(1)] * 65, "at most 64 tensors"),
        ([randn(*[1] * 9)], "at most 8 dimensions"),
    ):
        with pytest.raises(RuntimeError, match=complaint):
            forward(program(SCORE), captures)
    with pytest.raises(RuntimeError, match="cannot be combined with sequence"):
        forward(program(SCORE), key_ends=int32(2))
