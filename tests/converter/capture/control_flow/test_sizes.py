"""Python that computes with dynamic sizes, or tests them, keeps them dynamic."""

import math
import numbers

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import tracemark
from tests.helpers.parity import assert_matches, export, op_kinds
from tracemark import TracemarkWarning

pytestmark = pytest.mark.filterwarnings("error::tracemark.TracemarkWarning")

SHAPES = (5, 8), (9, 4), (7, 7), (12, 3)


def shorter_side(x):
    height, width = x.shape
    if height <= width:
        size = 4, int(4 * width / height)
    else:
        size = int(4 * height / width), 4
    return F.interpolate(x[None, None], size, mode="bilinear")


@pytest.mark.parametrize(
    "function",
    [
        shorter_side,
        lambda x: x[range(len(x)), x.argmax(1)],
        lambda x: x[: int(x.shape[0] * 0.7)] / math.sqrt(x.shape[1]) * float(len(x)),
        lambda x: x.new_ones(int(math.log2(x.shape[1])) + (2 if x.shape[0] % 2 == 0 else 5)) * math.log(len(x)),
    ],
)
def test_python_numbers_stay_dynamic_without_a_branch(function):
    assert "cond" not in op_kinds(assert_matches(function, *[(torch.randn(one),) for one in SHAPES], dynamic=[(0, 1)]))


def resized_and_padded(x):
    """Prepares an image as a detector does."""
    scale = min(10 / min(x.shape), 16 / max(x.shape))
    image = F.interpolate(x[None, None], scale_factor=scale, mode="bilinear", recompute_scale_factor=True)[0]
    height, width = (int(math.ceil(float(size) / 4.0) * 4.0) for size in image.shape[1:])
    batch = image.new_zeros(1, 1, height, width)
    batch[0, :, : image.shape[1], : image.shape[2]].copy_(image)
    features = F.avg_pool2d(batch, 4).permute(0, 2, 3, 1).reshape(1, -1)
    return batch, features.topk(min(6, features.shape[1])).values


def test_a_long_formula_with_floats_is_not_repeated_in_later_sizes():
    # These need padding on one axis, on both and on neither. The last leaves a single row of features.
    trials = [(torch.randn(one),) for one in ((5, 8), (7, 7), (12, 3), (1, 4))]
    assert_matches(resized_and_padded, *trials, dynamic=[(0, 1)])
    batch, _ = export(resized_and_padded, trials[0], [(0, 1)]).graph.output_node().args[0]
    assert all(size.node.expr.is_Symbol for size in batch.meta["val"].shape[2:])


def test_a_number_from_a_long_formula_can_be_tested_counted_and_negative():
    def model(x):
        def number():
            return int(len(x) * min(10 / min(x.shape), 16 / max(x.shape)) - 12.5)

        y = x + number() if x.sum() > 0 else x
        for _ in range(number()):
            y = y * 2
        return (y if number() > 0 else -y)[: number()]

    assert_matches(model, *[(torch.randn(one),) for one in SHAPES], dynamic=[(0, 1)])


def padded_to_even(x):
    if x.shape[0] % 2 or x.shape[1] > 7:
        x = F.pad(x, (0, 0, 0, x.shape[0] % 2))
    return x.reshape(-1, 2, x.shape[1]).sum(1)


def resized_on_each_side(x):
    height, width = x.shape
    if height <= width:
        return F.interpolate(x[None, None], (4, 4 * width // height), mode="bilinear")
    return F.interpolate(x[None, None], (4 * height // width, 4), mode="bilinear")


class Cropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions, self.layer = nn.Embedding(6, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, x):
        x = x if x.size(1) <= 6 else x[:, -6:]
        assert x.size(1) <= 6
        return self.layer(x[..., None] + self.positions(torch.arange(x.size(1))))


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("model", [padded_to_even, resized_on_each_side, Cropping().eval()])
def test_a_test_of_sizes_keeps_both_sides(model, first):
    trials = [(torch.randn(one),) for one in (SHAPES[first], *SHAPES)]
    assert "cond" in op_kinds(assert_matches(model, *trials, dynamic=[(0, 1)]))


def test_sizes_that_are_found_equal_after_a_branch_on_one_of_them():
    def model(x, y):
        x = x + 2 if x.shape[0] > 6 else x
        return (y + x) * max(x.shape[0], 1)

    assert_matches(model, *[(torch.randn(n), torch.randn(n)) for n in (5, 9, 1)], dynamic=[(0,), (0,)])


def test_a_bound_on_the_dim_settles_a_test():
    program = tracemark.export(Cropping().eval(), torch.randn(2, 4), dynamic_shapes=({1: Dim("length", max=6)},))
    assert "cond" not in op_kinds(tracemark.Converter().add_exported_program(program).convert())


def test_an_axis_that_the_model_bounds_is_reported_with_the_line():
    class Limited(nn.Module):
        def forward(self, x):
            if x.shape[1] > 6:
                raise ValueError("too long")
            return x * 2

    converter = tracemark.Converter().add_pytorch_module(Limited(), torch.ones(2, 4), dynamic_shapes=({1: Dim("n")},))
    line = Limited.forward.__code__.co_firstlineno + 1
    with pytest.warns(TracemarkWarning, match=rf"it needs n <= 6, because .*test_sizes.py:{line} relies"):
        converter.convert()


def by_isinstance(n):
    return 2.0 if isinstance(n, int) and n > 6 else 1.0


def by_abstract_class(n):
    return 2.0 if isinstance(n / 2, numbers.Real) and not isinstance(n / 2, numbers.Integral) and n > 6 else 1.0


def by_type(n):
    return 2.0 if type(n) is int and type(n > 6) is bool and isinstance(int, type) and n > 6 else 1.0


def by_pattern(n):
    match n:
        case int():
            return 2.0 if n > 6 else 1.0
    return 1.0


@pytest.mark.parametrize("factor", [by_isinstance, by_abstract_class, by_type, by_pattern])
def test_a_size_has_the_type_that_it_has_in_eager(factor):
    assert_matches(lambda x: x * factor(x.shape[0]), *[(torch.randn(shape),) for shape in SHAPES], dynamic=[(0, 1)])
    assert "type" not in globals() and "__class__" not in vars(torch.SymInt)
