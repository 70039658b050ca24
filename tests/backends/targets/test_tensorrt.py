"""What TensorRT lacks is rewritten: each case must build, and match eager on ONNX Runtime."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import tracemark
from tests.helpers.engines import assert_builds_and_matches
from tests.helpers.parity import Function, export

EXACT = {"rtol": 0, "atol": 0}


def integers(dtype):
    limits = torch.iinfo(dtype)
    edges = torch.tensor([limits.min, limits.min + 1, limits.max, limits.max - 1, 0, 1, 5], dtype=dtype)
    return torch.cat([edges, torch.randint(limits.min, limits.max, (9,), dtype=dtype)])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8], ids=str)
def test_bitwise_ops_are_exact(dtype, tmp_path):
    def model(x, y):
        return x & y, x | y, x ^ y, ~x, x & 15, x & 6, x >> 2

    assert_builds_and_matches(model, (integers(dtype)[:, None], integers(dtype)), folder=tmp_path)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8], ids=str)
def test_bytes_wrap_as_in_eager(dtype, tmp_path):
    table = torch.arange(2048).to(dtype)

    def model(x, wide):
        sums = (x + x.flip(0)) * 3
        yield torch.ones(2, dtype=dtype)
        yield sums, sums.float() / 2, sums > 7, wide.to(dtype), wide.short().abs().long(), table[wide % 2048] - x

    assert_builds_and_matches(
        lambda *args: list(model(*args)), (integers(dtype), integers(torch.int64)), folder=tmp_path
    )


def test_integer_products_and_powers_are_exact(tmp_path):
    def model(x, y):
        return x @ y, x**3, torch.relu(y.int()), x.sum(), x[0] ** y[:, 0].abs().clamp(max=5)

    trial = torch.randint(-(2**40), 2**40, (2, 3, 4)), torch.randint(-99, 99, (4, 5))
    assert_builds_and_matches(model, trial, folder=tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_scatters_that_reduce(dtype, tmp_path):
    def model(x, index, updates):
        reduced = [x.scatter_reduce(1, index, updates, kind) for kind in ("sum", "prod", "amax", "amin")]
        return *reduced, x.index_add(1, index[0], updates[:1].expand(3, -1)), x.scatter(1, index, 7)

    def trial(count):
        return (torch.randn(3, 4) * 3).to(dtype), torch.randint(4, (2, count)), (torch.randn(2, count) * 3).to(dtype)

    dynamic, profiles = [(), (1,), (1,)], {"args_1": [(2, 1), (2, 6), (2, 20)]}
    assert_builds_and_matches(model, trial(6), trial(1), trial(11), folder=tmp_path, dynamic=dynamic, profiles=profiles)


@pytest.mark.parametrize("length", [12, 1030, 521])
def test_fourier_transforms(length, tmp_path):
    def model(x):
        return torch.view_as_real(torch.fft.rfft(x, dim=1)), torch.view_as_real(
            torch.fft.fft(x + 1j * x.flip(0), dim=1)
        )

    assert_builds_and_matches(model, (torch.randn(2, length, 3),), folder=tmp_path, atol=1e-4)


def test_float_remainders_are_exact(tmp_path):
    def model(x, y):
        return torch.fmod(x, y), torch.fmod(x[:3], 4.0)

    x = torch.tensor([1.0, -1.0, 7.5, 1e30, 3e38, 0.0, 1e-30, math.inf, math.nan])
    y = torch.tensor([0.1, -0.3, 7.5, 1e-20, 3e38, 0.0, math.inf, math.nan])
    assert_builds_and_matches(model, (x[:, None], y), folder=tmp_path, **EXACT)


def test_layers_at_shapes_that_tensorrt_lacks(tmp_path):
    def model(x, image, weight):
        upsampled = F.conv_transpose2d(image, weight, stride=(2, 1), dilation=(2, 3), padding=1, output_padding=(1, 0))
        return x.softmax(0), x.log_softmax(0), x.argmax(), x.argmin(), upsampled

    trial = torch.randn(5), torch.randn(1, 2, 4, 5), torch.randn(2, 3, 3, 2)
    assert_builds_and_matches(model, trial, folder=tmp_path)


def test_workarounds_for_onnx_runtime_are_left_out(tmp_path):
    def model(x):
        return F.max_pool2d(x, 2).sigmoid(), x.tanh(), x.square().sum()

    graph = assert_builds_and_matches(model, (torch.randn(1, 2, 100, 100),), folder=tmp_path)
    assert {node.op_type for node in graph.node}.isdisjoint({"AveragePool", "Exp", "Clip", "Cast"})


@pytest.mark.parametrize("kind", ["none", "causal", "bool", "bias"])
def test_16_bit_attention_stays_whole(kind, tmp_path):
    def model(q, k, v, mask):
        given = {"bool": mask > -9, "bias": mask}.get(kind)
        return F.scaled_dot_product_attention(q, k, v, given, is_causal=kind == "causal", enable_gqa=True)

    def trial(length):
        mask = torch.randn(3, 1, 1, length)
        mask[0], mask[1, ..., 1:] = -math.inf, torch.finfo(torch.float16).min
        return *(torch.randn(3, heads, length, 16).half() for heads in (4, 2, 2)), mask.half()

    options = {"dynamic": [(2,), (2,), (2,), (3,)], "profiles": {"args_0_dim2": (2, 5, 64)}}
    options["profiles"]["args_3"] = [(3, 1, 1, length) for length in (2, 5, 64)]
    graph = assert_builds_and_matches(model, trial(5), trial(9), folder=tmp_path, opset=23, atol=4e-3, **options)
    assert "Attention" in {node.op_type for node in graph.node}


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: x.nonzero(), "shape depends on the data"),
        (lambda x: torch.ones(x[0].abs().long().item()), "shape depends on the data"),
        (lambda x: (x.double() * 3).float(), "no float64"),
        (lambda x: x.short(), "cannot pass int16"),
        (lambda x: x.repeat(1000).sort().values, "at most 3840"),
    ],
)
def test_check_names_what_is_left(model, reason):
    converter = tracemark.Converter().add_exported_program(export(model, (torch.randn(5),)))
    refusals = converter.check(target="tensorrt")
    assert refusals
    assert all(reason in one.reason for one in refusals)
    assert {one.origin.source_location.line for one in refusals} == {model.__code__.co_firstlineno}


def test_a_transform_of_dynamic_length_needs_a_bound():
    model = Function(lambda x: torch.fft.rfft(x).abs())

    def refusals(length):
        converter = tracemark.Converter().add_pytorch_module(
            model, (torch.randn(2, 8),), dynamic_shapes=(({1: length},),)
        )
        return converter.check(target="tensorrt")

    assert not refusals(Dim("length", min=4, max=100))
    assert "too long" in refusals(Dim.DYNAMIC)[0].reason
