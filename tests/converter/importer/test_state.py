import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tests.helpers.parity import export
from tracemark import ConversionError, Converter, UsageError
from tracemark.runtime import Model

ONE = (torch.ones(2),)


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor([1.0, 2.0]))
        self.register_buffer("scale", torch.tensor(10.0))

    def forward(self, x):
        before = self.total * self.scale
        self.total += x
        return before


class Reader(nn.Module):
    def __init__(self, accumulator):
        super().__init__()
        self.wrapped = accumulator

    def forward(self, x):
        return self.wrapped.total * x


class Rebinding(Accumulator):
    def forward(self, x):
        before = self.total * self.scale
        self.total = self.total + x
        return before


def load(converter, folder):
    converter.convert().save_asset(folder / "m.tmk")
    return Model.open(folder / "m.tmk")


@pytest.mark.parametrize("kind", [Accumulator, Rebinding])
@pytest.mark.parametrize("functional", [False, True])
def test_state_persists_resets_and_is_separate_in_each_session(tmp_path, kind, functional):
    program = export(kind(), ONE)
    model = load(Converter().add_exported_program(program.run_decompositions() if functional else program), tmp_path)
    other = model.new_session()
    assert [model.run([1, 1])["output"].tolist() for _ in range(2)] == [[10, 20], [20, 30]]
    assert other.run([5, 5])["output"].tolist() == [10, 20]
    model.reset()
    assert (model.state["total"].tolist(), other.state["total"].tolist()) == ([1, 2], [6, 7])
    assert (len(model.inputs), len(model.outputs)) == (1, 1)


def test_entry_points_share_the_state_of_one_tensor(tmp_path):
    accumulator = Accumulator()
    converter = Converter().add_pytorch_module(Reader(accumulator), ONE, entrypoint_name="read")
    model = load(converter.add_pytorch_module(accumulator, ONE, entrypoint_name="add"), tmp_path)
    model["add"].run([3, 3])
    assert model["read"].run([1, 1])["output"].tolist() == [4, 5]


@pytest.mark.parametrize(("names", "seen"), [(("a", "a"), [20, 30]), (("a", "b"), [10, 20]), (None, None)])
def test_separate_tensors_share_state_only_when_asked(tmp_path, names, seen):
    converter = Converter()
    for index, entry in enumerate(("first", "second")):
        converter.add_pytorch_module(Accumulator(), ONE, entrypoint_name=entry, state_names=names and [names[index]])
    if names is None:
        with pytest.raises(UsageError, match="both named 'total'"):
            converter.convert()
        return
    model = load(converter, tmp_path)
    model["first"].run([1, 1])
    assert model["second"].run([1, 1])["output"].tolist() == seen


def test_onnx_takes_and_returns_state_after_the_users_own(tmp_path):
    converter = Converter().add_pytorch_module(Accumulator(), ONE, state_names={"total": "sum"})
    converter.convert().save_onnx(tmp_path / "m.onnx")
    graph = onnx.load(tmp_path / "m.onnx").graph
    assert [one.name for one in (*graph.input, *graph.output)] == ["x", "sum", "output", "sum_updated"]


def test_the_initial_value_is_the_one_at_conversion(tmp_path):
    module = Accumulator()
    program = Converter().add_pytorch_module(module, ONE).convert()
    module(torch.ones(2))
    program.save_asset(tmp_path / "m.tmk")
    np.testing.assert_array_equal(Model.open(tmp_path / "m.tmk").state["total"], [1, 2])


def test_writing_to_memory_that_two_buffers_share_is_refused():
    module = Accumulator()
    module.scale = module.total[0]
    with pytest.raises(ConversionError, match="'total', which shares memory with 'scale'"):
        Converter().add_pytorch_module(module, ONE).convert()


def test_an_unknown_state_name_lists_the_buffers():
    with pytest.raises(UsageError, match=r"'totl', which is no buffer.*'total'"):
        Converter().add_pytorch_module(Accumulator(), ONE, state_names={"totl": "sum"}).convert()


def test_reshaping_a_buffer_in_place_is_refused():
    class Turning(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("square", torch.rand(2, 2))

        def forward(self, x):
            return x + self.square.t_()

    with pytest.raises(ConversionError, match=r"(?s)reshapes a weight or a buffer in place.*square\.t_"):
        Converter().add_pytorch_module(Turning(), ONE).convert()


@pytest.mark.parametrize("write", [torch.Tensor.add_, torch.Tensor.mul_])
def test_exporting_does_not_write_to_a_plain_tensor_attribute(write, tmp_path):
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.level = torch.ones(1)

        def forward(self, x):
            return x * write(self.level, 2)

    module = Plain()
    Converter().add_pytorch_module(module, (torch.ones(1),)).convert().save_asset(tmp_path / "model.tmk")
    assert module.level == 1
    model = Model.open(tmp_path / "model.tmk")
    assert [model.run([3.0])["output"].item() for _ in range(3)] == [module(3.0).item() for _ in range(3)]
