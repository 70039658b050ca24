import onnx
import pytest
import torch

from tests.helpers.parts import inputs_by_part, kinds_by_part, parsed, split
from tracemark import Converter, UsageError
from tracemark.partitioning import BySize

LAYER = 64 * 64 * 4
WEIGHTS = {name: torch.randn(64, 64) for name in "abcd"}


def residual_layers(names, stored="float32", used="float32"):
    lines = [f"def main(x0: {used}[2, 64]):"]
    for index, name in enumerate(names):
        lines += [
            f"    stored = constant(value=weight({stored}[64, 64], {name!r}))",
            f"    w = cast(stored, dtype={used})",
            f"    product = linear(x{index}, w)",
            "    gate = sigmoid(product)",
            f"    x{index + 1} = add(x{index}, gate)",
        ]
    return "\n".join([*lines, f"    return {{'y': x{len(names)}}}"])


def held(program):
    return [part.weight_bytes for part in program.partition_report().parts.values()]


def written_bytes(program, part, folder):
    program.save_onnx(folder / "part.onnx", entrypoint_name=part)
    tensors = onnx.load(folder / "part.onnx").graph.initializer
    return sum(len(one.raw_data) for one in tensors if one.dims and one.data_type != onnx.TensorProto.INT64)


@pytest.mark.parametrize(("layers", "parts"), [(1, 4), (1.9, 4), (2, 2), (3, 2), (4, 1)])
def test_the_fewest_parts_that_fit_are_cut_where_one_tensor_crosses(layers, parts):
    program = split(residual_layers("abcd"), BySize(int(layers * LAYER)), weights=WEIGHTS)
    assert (len(held(program)), sum(held(program))) == (parts, 4 * LAYER)
    assert max(held(program)) <= layers * LAYER
    assert {len(inputs) for inputs in inputs_by_part(program).values()} == {1}


def test_a_tied_weight_counts_once_in_a_part():
    assert held(split(residual_layers("aabb"), BySize(LAYER), weights=WEIGHTS)) == [LAYER, LAYER]


@pytest.mark.parametrize(("stored", "used"), [("float32", "float16"), ("int8", "float32")])
def test_weights_count_as_they_are_stored(stored, used, tmp_path):
    weights = {name: (tensor * 9).to(getattr(torch, stored)) for name, tensor in WEIGHTS.items()}
    program = split(residual_layers("abcd", stored, used), BySize(LAYER), weights=weights)
    for name, part in program.partition_report().parts.items():
        assert written_bytes(program, name, tmp_path) == part.weight_bytes == LAYER


@pytest.mark.parametrize(("precision", "share"), [("fp16", 2), ("int8", 4), ("int4", 8)])
def test_narrower_weights_need_fewer_parts(precision, share, tmp_path):
    layers = torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in range(4)))
    whole = Converter().add_pytorch_module(layers, (torch.randn(2, 128),)).convert(precision=precision)
    budget = int(2.5 * 128 * 128 * 4 / share)
    program = whole.partition(BySize(budget))
    assert len(held(program)) == 2
    for name, part in program.partition_report().parts.items():
        assert written_bytes(program, name, tmp_path) == part.weight_bytes <= budget


def test_a_weight_that_is_returned_counts():
    text = residual_layers("a").replace(
        "return {", "b = constant(value=weight(float32[64, 64], 'b'))\n    return {'b': b, "
    )
    program = split(text, BySize(LAYER), weights=WEIGHTS)
    assert held(program) == [LAYER, LAYER]
    assert ["reshape"] in kinds_by_part(program).values()


def test_an_op_that_cannot_fit_is_named():
    with pytest.raises(UsageError, match=r"the one op at <ir>:4 \(ir\) reads 16,384 bytes of weights \(a\)"):
        parsed(residual_layers("a"), WEIGHTS).partition(BySize(LAYER - 1))


@pytest.mark.parametrize("budget", [0, 1.5, "2GB", True])
def test_the_budget_is_a_positive_int(budget):
    with pytest.raises(UsageError, match="positive int"):
        BySize(budget)
