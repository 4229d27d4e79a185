"""Each operation that a function may use gives torch's dtype, values and gradients."""

import math
import operator
from functools import partial
from itertools import product

import numpy
import pytest
import torch
import torch.nn.functional as F

import sdpa
from sdpa._core.programs.values import ELEMENTWISE
from tests.support.compare import BF16, F16, F32, F64, TOLERANCE

pytestmark = pytest.mark.usefixtures("on_cpu")

BOOL, U8, I32, I64 = torch.bool, torch.uint8, torch.int32, torch.int64
REALS = [-30, -6.5, -3, -2.5, -1, -0.75, -0.5, -1e-3, 0, 1e-4, 0.3, 0.5, 1, 1.5, 2, 3, 6, 7.25, 25]
EXTREMES = [-math.inf, math.inf, math.nan, -0.0]
INTEGERS = [-100, -7, -3, -2, -1, 0, 1, 2, 3, 5, 12]

UNARY = """
    abs absolute acos acosh arccos arccosh arcsin arcsinh arctan arctanh asin asinh atan atanh
    bitwise_not ceil celu clone cos cosh deg2rad detach elu erf exp exp2 expit expm1 fix floor frac
    gelu hardshrink hardsigmoid hardswish hardtanh isfinite isinf isnan isneginf isposinf leaky_relu
    log log10 log1p log2 logical_not logit logsigmoid mish nan_to_num neg negative ones_like
    positive rad2deg reciprocal relu relu6 round rsqrt selu sgn sigmoid sign signbit silu sin sinc
    sinh softplus softshrink softsign sqrt square tan tanh tanhshrink trunc zeros_like
    bool byte char short int long half bfloat16 float double contiguous
""".split()  # noqa: SIM905
BINARY = """
    add arctan2 atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
    clamp clamp_max clamp_min clip copysign div divide eq float_power floor_divide fmax fmin fmod ge
    greater greater_equal gt heaviside hypot isclose ldexp le less less_equal logaddexp logaddexp2
    logical_and logical_or logical_xor lt max maximum min minimum mul multiply ne not_equal pow
    remainder rsub sub subtract true_divide type_as xlog1py xlogy
""".split()  # noqa: SIM905
OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift eq ne lt le gt ge"
WITH_OPTIONS = {
    "add": lambda x, y: torch.add(input=x, other=y, alpha=3),
    "sub": lambda x, y: x.sub(y, alpha=2),
    "rsub": lambda x, y: torch.rsub(x, y, alpha=2),
    "div trunc": lambda x, y: torch.div(x, y.abs() + 1, rounding_mode="trunc"),
    "div floor": lambda x, y: x.div(y.abs() + 1, rounding_mode="floor"),
    "clamp": lambda x, y: torch.clamp(x, min=y, max=y + 2) + x.clamp(-1, 2.5) + x.clip(max=1),
    "where": lambda x, y: torch.where(condition=x > y, input=x, other=y * 2),
    "where numbers": lambda x, y: torch.where(x > y, 1, -2.5) + torch.where(x < 0, 2, y),
    "where method": lambda x, y: x.where(x > y, y) + torch.tensor(1).where(x > 0, other=y),
    "masked_fill": lambda x, y: x.masked_fill(mask=y > 0, value=-3),
    "round": lambda x, y: torch.round(x * 3, decimals=-1) + y.round(decimals=1),
    "lerp": lambda x, y: torch.lerp(x, y, 0.25) + x.lerp(end=y, weight=x),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=2),
    "addcdiv": lambda x, y: x.addcdiv(y, x.abs() + 1, value=0.5),
    "threshold": lambda x, y: F.threshold(x, 1, -2) + torch.threshold(y, 0, 5),
    "full_like": lambda x, y: torch.full_like(x, 2.75) + torch.ones_like(y, dtype=F16),
    "fill": lambda x, y: x.clone().fill_(3) + y.clone().zero_(),
    "copy": lambda x, y: x.clone().copy_(y),
    "new": lambda x, y: x.new_full((), 2.5) + y.new_zeros([]) + x.new_tensor(3) * y.new_ones(()),
    "to": lambda x, y: x.to(y).to("cpu", F32).to(device=y.device, dtype=F64).type(F32),
    "gelu": lambda x, y: F.gelu(x, approximate="tanh"),
    "softplus": lambda x, y: F.softplus(x, beta=2, threshold=5),
    "elu": lambda x, y: F.elu(x, alpha=0.5) + F.celu(y, 2.0) + F.leaky_relu(x, 0.2),
    "hardtanh": lambda x, y: F.hardtanh(x, -2.5, 3.0) + F.softshrink(y, 1.0),
    "inplace": lambda x, y: (F.relu(z := x.clone(), inplace=True), z)[1],
    "logit": lambda x, y: torch.special.logit(x, eps=0.01),
    "nan_to_num": lambda x, y: (x.detach() / y.detach()).nan_to_num(1.0, posinf=2.0, neginf=-3.0),
    "aten": lambda x, y: torch.ops.aten.mul.Tensor(torch.ops.aten.neg(x), y),
    "module": lambda x, y: torch.nn.Tanh()(x) + torch.nn.SiLU()(y),
    "unary operators": lambda x, y: abs(-x) + (+y),
    "powers": lambda x, y: x**0 + x**1 + x**3 + y**2 + (x.abs() + 1) ** -2 + (y.abs() + 1) ** -0.5,
}


def samples(dtype, extremes):
    if dtype.is_floating_point:
        return torch.tensor(REALS + EXTREMES * extremes, dtype=dtype)
    return torch.tensor([False, True] if dtype == BOOL else INTEGERS).to(dtype)


def in_kernel(function, operands):
    """Each row has one key, so its LSE is its score. Large numbers stand for the non-finite."""
    dtypes = []

    def score_mod(score, b, h, i, j):
        result = function(*[each[i] for each in operands])
        dtypes.append(result.dtype)
        return finite(result)

    query = torch.zeros(1, 1, len(operands[0]), 1, dtype=F64)
    key = query[:, :, :1]
    _, lse = sdpa.attention(query, key, key, score_mod=score_mod, return_lse=True)
    return lse.flatten(), dtypes[0]


def finite(result):
    return result.double().nan_to_num(1e300, 2e300, -2e300)


def gradients(result, operands):
    leaves = [each for each in operands if each.requires_grad]
    if not (leaves and result.requires_grad):
        return [torch.zeros_like(each) for each in leaves]
    return torch.autograd.grad(result.sum(), leaves, materialize_grads=True)


def assert_each_close(got, answers, tolerance, operands, label):
    """torch's `answers` are in the operands' dtypes and in float64. We may round more finely."""
    close = [torch.isclose(got.double(), x.double(), tolerance, tolerance / 10) for x in answers]
    is_right = torch.stack(close).any(0)
    wrong = torch.stack([x.detach().double() for x in (*operands, got, *answers)], 1)[~is_right]
    assert is_right.all(), f"{label}: operands, ours and torch's are {wrong[:4].tolist()}"


def agrees(function, *dtypes, extremes=True, admits=None):
    """Compares on all combinations of the samples. Returns whether torch takes these dtypes."""
    grids = torch.meshgrid([samples(each, extremes).double() for each in dtypes], indexing="ij")
    operands = [grid.flatten().to(dtype) for grid, dtype in zip(grids, dtypes, strict=True)]
    if admits is not None:
        operands = [each[admits(*operands)] for each in operands]
    operands = [each.requires_grad_(each.is_floating_point()) for each in operands]
    try:
        want = function(*operands).expand(operands[0].shape)
    except (RuntimeError, TypeError):
        return False
    wide = function(*[x.double() if x.is_floating_point() else x for x in operands])
    answers = [want, wide.to(want.dtype).expand(want.shape)]
    got, dtype = in_kernel(function, operands)
    assert dtype == want.dtype, dtypes
    tolerance = TOLERANCE.get(dtype, 0)
    assert_each_close(got, [finite(x) for x in answers], tolerance, operands, f"values of {dtypes}")
    try:
        wanted = [gradients(each, operands) for each in answers]
    except RuntimeError:  # torch has no derivative of this operation.
        return True
    is_ordinary = torch.stack([x.isfinite() for x in (want, *operands, *wanted[0])]).all(0)
    for grads in zip(gradients(got, operands), *wanted, strict=True):
        grad, *exact = (torch.where(is_ordinary, each, 0) for each in grads)
        limit = max(tolerance, TOLERANCE[grad.dtype])
        assert_each_close(grad, exact, limit, operands, f"gradients of {dtypes}")
    return True


def as_method(name, x, *others):
    return getattr(x, name)(*others)


def in_place(change, x, *others):
    target = x.clone()
    change(target, *others)
    return target


def exact_fmod(x, y):
    """torch's slope is from the rounded quotient, which may be one more than its value's."""
    if not (x.ndim and y.is_floating_point()):
        return x.fmod(y)
    left = x.fmod(y.detach())
    wholes = ((x - left) / y).round().detach()
    return torch.where(y.isfinite(), left - wholes * (y - y.detach()), left)


def spellings(name):
    if name == "fmod":
        yield exact_fmod
        return
    if name == "hardsigmoid":  # torch's own slope is a float32 sixth, even in float64.
        yield lambda x: F.hardsigmoid(x.float())
        return
    yield from {getattr(space, name) for space in (torch, F, torch.special) if hasattr(space, name)}
    if hasattr(torch.Tensor, name):
        yield partial(as_method, name)
    # In place, torch's logical operations pass a gradient on as if they had changed nothing.
    if hasattr(torch.Tensor, f"{name}_") and not name.startswith("logical"):
        yield partial(in_place, partial(as_method, f"{name}_"))


def defined_for(name):
    """Leaves out the operands for which torch raises, or C++ defines no result."""
    if name in ("floor_divide", "floordiv", "remainder", "mod", "fmod"):
        return lambda x, y: (y != 0) | x.is_floating_point() | y.is_floating_point()
    if name == "pow":
        return lambda x, y: (
            (y < 64) | (x.double().abs() < 2) | x.is_floating_point() | y.is_floating_point()
        )
    if name in ("byte", "char", "short", "int", "long"):
        return lambda x: x.isfinite() & ((x >= 0) | (name != "byte") | (not x.is_floating_point()))
    return None


@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_operand(name):
    cases = product(spellings(name), (F32, F64, BF16, I64, U8, BOOL))
    assert sum(agrees(each, dtype, admits=defined_for(name)) for each, dtype in cases)


@pytest.mark.parametrize("name", BINARY)
def test_functions_of_two_operands(name):
    pairs = [(F32, F32), (F32, F64), (F16, F16), (I64, F32), (I64, I64), (I32, U8), (BOOL, BOOL)]
    cases = product(spellings(name), pairs)
    assert sum(agrees(each, *pair, admits=defined_for(name)) for each, pair in cases)


@pytest.mark.parametrize("name", OPERATORS.split())
def test_operators(name):
    forms = [getattr(operator, name)]
    if change := getattr(operator, f"i{name.rstrip('_')}", None):
        forms.append(partial(in_place, change))
    pairs = [(F32, F32), (BF16, F32), (F64, I32), (I64, I64), (I32, I64), (BOOL, I32), (BOOL, BOOL)]
    assert sum(agrees(each, *pair, admits=defined_for(name)) for each in forms for pair in pairs)


NUMBERS = [3, -2, 2, 0.5, -1.5, 10.0, True, numpy.int32(3), numpy.float32(2.5), numpy.float64(2)]


@pytest.mark.parametrize("name", OPERATORS.split())
def test_operators_with_a_number_on_either_side(name):
    function, count = getattr(operator, name), 0
    is_division = name in ("floordiv", "mod")
    for number, dtype in product(NUMBERS, (F32, BF16, I64, I32, BOOL)):
        count += agrees(lambda x, n=number: function(x, n), dtype)
        admits = (lambda x: (x != 0) | x.is_floating_point()) if is_division else None
        count += agrees(lambda x, n=number: function(n, x), dtype, admits=admits)
    assert count


@pytest.mark.parametrize("name", OPERATORS.split())
def test_operators_with_a_captured_number_on_either_side(name):
    function, count = getattr(operator, name), 0
    for own, dtype in product((F64, I32), (F32, I64)):
        number = torch.tensor(3, dtype=own)

        def like(x, number=number):
            """Beside whole tensors, one with no dimensions would count for less in promotion."""
            return number.expand(x.shape) if x.ndim else number

        count += agrees(lambda x: function(x, like(x)), dtype)
        count += agrees(lambda x: function(like(x), x), dtype, admits=lambda x: x != 0)
    assert count


@pytest.mark.parametrize("name", WITH_OPTIONS)
def test_options_and_keywords(name):
    pairs = [(F32, F32), (F64, F64), (I64, I64), (F32, I32)]
    assert sum(agrees(WITH_OPTIONS[name], *pair, extremes=False) for pair in pairs)


def test_no_operation_goes_untested():
    other_spellings = {"_threshold", "log_sigmoid", "zero"}
    assert set(ELEMENTWISE) <= {*UNARY, *BINARY, *WITH_OPTIONS, *other_spellings}


def test_integers_become_the_default_dtype():
    torch.set_default_dtype(F64)
    try:
        assert agrees(lambda x: (x / 3).exp() + x * 0.1 + x.sinh(), I64)
    finally:
        torch.set_default_dtype(F32)
