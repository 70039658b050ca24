import math

import pytest
import torch

from tests.helpers.extremes import assert_all_match, every_pair, hard_floats, hard_integers, relative
from tests.helpers.parity import assert_matches, convert, onnx_session, run_onnx

FLOATS = [torch.float32, torch.float64]
DIVISIONS = [torch.floor_divide, torch.remainder, torch.fmod, lambda x, y: x.div(y, rounding_mode="trunc")]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int16, torch.uint8])
def test_integers_are_exact_over_their_whole_range(dtype):
    x, y = every_pair(hard_integers(dtype))
    divisions = [lambda x, y, divide=divide: divide(x, torch.where(y == 0, 5, y)) for divide in DIVISIONS]
    shifts = [torch.bitwise_left_shift, torch.bitwise_right_shift]
    unary = [lambda x, y: (x.sign(), x.relu(), x**5, x**0, 3**x, x // 4, x % 4, x << 3, x >> 3, x.clamp(1, 100))]
    assert_all_match([*divisions, *shifts, *unary, torch.pow, torch.gcd, torch.lcm, torch.maximum, torch.fmin], x, y)


def test_the_lowest_integer_over_minus_one_wraps(tmp_path):
    lowest = torch.iinfo(torch.int64).min
    given = torch.tensor([lowest, 7]), torch.tensor([-1, -1])
    convert(lambda x, y: [divide(x, y) for divide in DIVISIONS], given).save_onnx(tmp_path / "model.onnx")
    results = run_onnx(onnx_session(tmp_path / "model.onnx"), [one.numpy() for one in given])
    assert [one.tolist() for one in results] == [[lowest, -7], [0, 0], [0, 0], [lowest, -7]]


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_division_rounds_as_eager_does(dtype):
    values = hard_floats(dtype)
    by_numbers = [lambda x, y: (x % 1, x // 1, x // 0.1, 7 % x, x.fmod(-2), x.round(decimals=2), x.round(decimals=-1))]
    assert_all_match([*DIVISIONS, *by_numbers], *every_pair(values[values.abs() != 1e20]), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_elementary_functions_keep_relative_precision(dtype):
    names = (
        "log1p expm1 log2 log10 exp2 sigmoid tanh erf tan asin acos atan sinh cosh asinh acosh atanh "
        "sign signbit trunc frac isinf isposinf isneginf isfinite nan_to_num logit deg2rad square"
    )
    others = [lambda x: (x**0.5, x**-0.5, x.logit(0.1), x.frexp(), x.clamp(1, 0), x.clamp(math.nan, 1))]
    functions = [getattr(torch, name) for name in names.split()]
    assert_all_match([*functions, *others], hard_floats(dtype), **relative(dtype))


@pytest.mark.filterwarnings("ignore:.*has fp16 ops")
@pytest.mark.parametrize("name", ["isinf", "isposinf", "isneginf", "isfinite", "nan_to_num"])
def test_an_overflow_in_float16_is_seen(name):
    x = torch.tensor([1, 255.875, 256, -256, 3000, math.inf, -math.inf, math.nan]).half()
    assert_matches(lambda x, y: getattr(torch, name)(x * y), (x, torch.full_like(x, 256)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_two_floats(dtype):
    names = "atan2 hypot logaddexp xlogy copysign fmax fmin heaviside isclose"
    functions = [getattr(torch, name) for name in names.split()]
    assert_all_match([*functions, torch.special.xlog1py], *every_pair(hard_floats(dtype)), **relative(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, *FLOATS])
def test_exponents_and_neighbours_are_exact(dtype):
    limits = torch.finfo(dtype)
    ends = torch.tensor([limits.max, -limits.max, limits.tiny, limits.tiny * limits.eps, 1 - limits.eps], dtype=dtype)
    x, y = every_pair(torch.cat([ends, hard_floats(dtype)]))
    assert_all_match([torch.nextafter, lambda x, y: x.frexp()], x, y, rtol=0, atol=0)


def test_logarithms_of_powers_are_whole():
    exponents = torch.arange(-30.0, 31.0)
    assert_matches(
        lambda x, y: (x.log2(), y.log10()), (2**exponents, (10 ** exponents.double()).float()), rtol=0, atol=0
    )


def test_a_zero_keeps_its_sign():
    functions = [torch.trunc, torch.log1p, torch.expm1, lambda x: x // 2, lambda x: x.abs().copysign(x)]
    inverses = [lambda x, function=function: 1 / function(x) for function in functions]
    assert_all_match(inverses, torch.tensor([0.0, -0.0, -0.5, 0.5]))


def test_integers_and_bools_are_promoted():
    def mixed(count, flag, scale):
        return (
            *(count.clamp(min=1.5), count.clamp(scale, scale + 2), count**-0.5, count // 1.5, count % scale),
            *(count.log2(), count.atan2(flag), flag.sign(), flag**2, flag.clamp(max=0.5), (count * scale).ldexp(count)),
        )

    assert_matches(mixed, (torch.tensor([1, 2, 30, -7]), torch.tensor([[True], [False]]), torch.tensor(1.25)))


def test_sizes_are_operands():
    def by_length(x):
        return x // x.shape[0], x % x.shape[0], x.clamp(max=x.shape[0]), x << x.shape[0], x ** x.shape[0]

    assert_matches(by_length, *[(torch.randint(-9, 9, (n,)),) for n in (4, 1, 7)], dynamic=[(0,)])
