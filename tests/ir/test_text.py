import pytest
import torch

from examples.tiny_decoder import build
from tests.helpers.parity import convert
from tracemark import Converter
from tracemark.errors import IRError
from tracemark.ir import interpreter
from tracemark.ir.text import parse_module, print_module, weights_by_label


def assert_round_trips(program, *inputs):
    module = program._module
    parsed = parse_module(str(program), weights_by_label(module))
    assert print_module(parsed) == str(program)
    for original, copy in zip(module.graphs(), parsed.graphs(), strict=True):
        assert [op.origins for op in copy.walk()] == [op.origins for op in original.walk()]
        torch.testing.assert_close(interpreter.run(copy, inputs), interpreter.run(original, inputs), equal_nan=True)


def test_a_model_round_trips_with_its_origins():
    module, example, sizes = build()
    converter = Converter().add_pytorch_module(
        module, example, dynamic_shapes=sizes, entrypoint_name="text-model", input_names=["input.1"]
    )
    assert_round_trips(converter.convert(), torch.randint(256, (3, 5)))


def test_regions_state_and_odd_numbers_round_trip():
    class Odd(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x[-1]
            return torch.cond(
                x.sum() > 0, lambda x: x * -0.0, lambda x: x.masked_fill(x > 0, torch.nan) - torch.inf, (x,)
            )

    assert_round_trips(convert(Odd(), (torch.randn(4, 3),), [(0,)]), -torch.rand(2, 3), torch.ones(3))


def test_an_op_without_an_origin_gets_its_line():
    module = parse_module("def main(x: float32[2]):\n    y = relu(x)\n    return {'y': y}")
    assert str(module.graphs()[0].first.origins[0].source_location) == "<ir>:2"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("y = relu(z)", "line 2: 'z' is not defined"),
        ("y = frobnicate(x)", "line 2: there is no op named 'frobnicate'"),
        ("y = reshape(x, shape=[3])", "line 2: .*number of elements changes"),
        ("y = relu(x", "line 2: "),
        ("y, z = relu(x)", "line 2: relu has 1 results"),
        ("y = constant(value=weight(float32[99], 'w'))", "line 2: no data was given"),
        ("y = relu(x) @ [origin('', '', '', '', [1], 'line')]", "line 2: a call stack is a list of frames"),
        ("y = relu(x) @ [frame('a.py', 'one')]", "line 2: argument 2 cannot be of type str"),
        ("y = constant(value=__import__('os'))", "line 2: '__import__' is not defined"),
    ],
)
def test_mistakes_name_their_line(line, message):
    with pytest.raises(IRError, match=message):
        parse_module(f"def main(x: float32[2]):\n    {line}\n    return {{'y': y}}")
