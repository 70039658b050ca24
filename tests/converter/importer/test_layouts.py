"""Results that depend on where elements lie in memory match eager, or are refused."""

import numpy as np
import onnx
import pytest
import torch

import tracemark
from tests.helpers.parity import (
    Function,
    arrays,
    assert_matches,
    assert_same,
    convert,
    input_arrays,
    onnx_session,
    run_onnx,
)
from tracemark import ConversionError, InputError
from tracemark.runtime import Model


@pytest.fixture
def opened(tmp_path):
    def open_asset(model, example, dynamic=None):
        convert(model, example, dynamic).save_asset(tmp_path / "model.tmk")
        return Model.open(tmp_path / "model.tmk", threads=1)

    return open_asset


def assert_refused(model, example, reason, dynamic=None):
    with pytest.raises(ConversionError, match=reason) as caught:
        convert(model, example, dynamic)
    assert "test_layouts.py:" in str(caught.value)


def after(write):
    def model(x):
        y = x.clone()
        write(y)
        return y

    return model


@pytest.mark.parametrize(
    "write",
    [
        lambda y: y.expand(2, 6).masked_fill_(torch.eye(2, 6, dtype=torch.bool), 9),
        lambda y: y.broadcast_to(2, 6).index_fill_(0, torch.tensor([0]), 9),
        lambda y: torch.meshgrid(y, torch.ones(2), indexing="ij")[0].__setitem__(torch.tensor([1]), 9),
        lambda y: y.unfold(0, 3, 1).add_(1),
        lambda y: y.unfold(0, 2, 1)[1:].T.mul_(2),
        lambda y: y.as_strided((3, 2), (1, 1)).add_(1),
        lambda y: torch.add(torch.ones(5, 2), 1, out=y.unfold(0, 2, 1)),
    ],
)
def test_a_write_to_a_view_that_overlaps_itself_is_refused(write):
    assert_refused(after(write), (torch.randn(6),), "elements share memory")


@pytest.mark.parametrize(
    "write",
    [
        lambda y: y.expand(2, -1)[1].add_(1),
        lambda y: y.expand(1, -1).add_(1),
        lambda y: y.expand(2, -1)[:, 1:].fill_(3),
        lambda y: y.unfold(0, 2, 1)[1:].zero_(),
        lambda y: y.unfold(0, 2, 1)[::2].add_(1),
        lambda y: y.unfold(0, 2, 3).mul_(2),
    ],
)
def test_a_write_that_overlap_cannot_affect_converts(write):
    assert_matches(after(write), *[(torch.randn(n),) for n in (12, 9, 15)], dynamic=[(0,)])


def test_sizes_at_which_a_written_view_would_overlap_are_refused(opened):
    def model(x):
        y = torch.zeros(16)
        y.as_strided((2, x.shape[0]), (4, 1)).add_(x)
        return y

    asset, x = opened(model, (torch.ones(3),), [(0,)]), torch.randn(4)
    assert_same(list(asset.run(x).values()), arrays(model(x)))
    with pytest.raises(InputError, match=r"test_layouts\.py"):
        asset.run(torch.ones(5))


@pytest.mark.parametrize(
    "write",
    [
        lambda y: y[1:].add_(y[:-1]),
        lambda y: y[:-1].copy_(y[1:]),
        lambda y: y[:, 1:].add_(y[:, :-1]),
        lambda y: y.add_(y.T),
        lambda y: y.sub_(y[0]),
    ],
)
def test_a_write_that_reads_what_it_overwrites_is_refused(write):
    assert_refused(after(write), (torch.randn(40, 40),), "also reads")


@pytest.mark.parametrize(
    "write",
    [
        lambda y: y[:, :2].add_(y[:, 2:]),
        lambda y: y[:, :-1].copy_(y[:, 1:]),
        lambda y: y.mul_(y),
        lambda y: y.fill_(y[0, 0]),
    ],
)
def test_a_write_may_read_what_it_leaves_intact(write):
    assert_matches(after(write), (torch.randn(4, 4),))


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize(
    "model",
    [
        after(lambda y: torch.add(y[:2], 1, out=y[:0])),
        after(lambda y: torch.add(torch.ones(2), 1, out=y[3:])),
        after(lambda y: torch.add(torch.ones(2), 1, out=y.detach())),
        after(lambda y: torch.sort(torch.ones(2), out=(y[:0], torch.empty(0, dtype=torch.int64)))),
        lambda x: torch.add(torch.ones(2), 1, out=x),
    ],
)
def test_resizing_an_out_tensor_that_others_see_is_refused(model):
    assert_refused(model, (torch.randn(6),), "resizes an out= tensor")


def test_resizing_an_empty_out_tensor_leaves_its_views_empty():
    def model(x):
        base = torch.tensor([])
        view = base.view(0, 2)
        return torch.add(x, 1, out=base.detach()), torch.mul(x, 2, out=x.new_empty(0).float()), base, view

    assert_matches(model, (torch.randn(3),))


def test_a_resized_view_still_writes_to_its_base():
    assert_matches(after(lambda y: y[1:5].resize_(1, 2).add_(1)), (torch.randn(6),))
    assert_refused(after(lambda y: y[1:3].resize_(4).add_(1)), (torch.randn(6),), "grows the tensor")


class Buffered(torch.nn.Module):
    def __init__(self, buffer, step):
        super().__init__()
        self.step = step
        self.register_buffer("kept", buffer)

    def forward(self, x):
        return self.step(self.kept, x)


def test_a_write_to_an_expanded_buffer_is_refused():
    module = Buffered(torch.zeros(3).expand(2, 3), lambda kept, x: (kept[0].add_(x), kept + 0))
    assert_refused(module, (torch.ones(3),), "elements share memory")


COPIES = {
    "reshape": lambda y: y.T.reshape(-1),
    "flatten": lambda y: y[:, :2].flatten(),
    "ravel": lambda y: y[:, 1].ravel(),
    "contiguous": lambda y: y.T.contiguous(),
}


@pytest.mark.parametrize("is_base_written", [False, True])
@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_a_size_at_which_a_copy_becomes_a_view_is_refused_if_a_write_shows_it(copy, is_base_written, tmp_path):
    def model(x):
        y = x + 1
        z = copy(y)
        (y if is_base_written else z).mul_(2)
        return y, z

    program = assert_matches(model, *[(torch.randn(n, 4),) for n in (3, 2, 7)], dynamic=[(0,)])
    program.save_asset(tmp_path / "model.tmk")
    program.save_onnx(tmp_path / "model.onnx")
    with pytest.raises(InputError, match=r"test_layouts\.py"):
        Model.open(tmp_path / "model.tmk").run(torch.ones(1, 4))
    with pytest.raises(Exception, match="Reshape node"):
        run_onnx(onnx_session(tmp_path / "model.onnx"), arrays(torch.ones(1, 4)))


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_a_copy_that_no_write_shows_takes_any_size_and_layout(copy, opened):
    def model(x):
        return copy((x + 1).relu_()).mul_(2)

    asset = opened(model, (torch.randn(3, 4),), [(0,)])
    for x in (torch.randn(1, 4), torch.randn(4, 5).T):
        assert_same(list(asset.run(x).values()), arrays(model(x)))


def test_a_batch_of_one_is_kept_where_other_axes_force_the_copy():
    model = after(lambda y: y.transpose(1, 2).reshape(-1).add_(1))
    assert_matches(model, *[(torch.randn(n, 2, 3),) for n in (4, 1, 0)], dynamic=[(0,)])


def test_a_reshape_that_changes_nothing_at_some_sizes_is_refused_there(opened):
    asset = opened(after(lambda y: y.T.reshape(y.shape).add_(1)), (torch.ones(3, 5),), [(0, 1)])
    with pytest.raises(InputError):
        asset.run(torch.ones(4, 4))


BY_INPUT_LAYOUT = {
    "reshape": lambda x: x.reshape(-1).add_(1),
    "reshape-of-a-result": after(lambda y: y.reshape(-1).add_(1)),
    "contiguous": lambda x: x.contiguous().add_(1),
    "contiguous-result": after(lambda y: y.contiguous().add_(1)),
    "as_strided": lambda x: (x + 1).as_strided((2, 2), (1, 2)),
    "resize": lambda x: x.clone().resize_(5),
}


@pytest.mark.parametrize("model", BY_INPUT_LAYOUT.values(), ids=BY_INPUT_LAYOUT)
def test_an_input_whose_layout_shows_must_be_contiguous(model, opened):
    assert_matches(model, (torch.randn(3, 4),))
    with pytest.raises(InputError, match=r"is not contiguous.*test_layouts\.py"):
        opened(model, (torch.randn(3, 4),)).run(torch.randn(4, 3).T)
    assert_refused(model, (torch.randn(4, 3).T,), "give a contiguous example")


def test_an_onnx_file_gains_no_node_for_a_layout(tmp_path):
    convert(BY_INPUT_LAYOUT["reshape-of-a-result"], (torch.randn(3, 4),)).save_onnx(tmp_path / "model.onnx")
    assert {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node} <= {"Add", "Reshape"}


def test_only_the_inputs_behind_a_layout_must_be_contiguous(opened):
    def model(x, y):
        return x.as_strided((2,), (2,)), (y @ y.T).as_strided((2,), (2,))

    given = torch.randn(3, 4), torch.randn(4, 3).T
    assert_same(list(opened(model, given).run(*given).values()), arrays(model(*given)))


def scale(a, b, c):
    return a.add_(1) * b + c


def test_a_written_input_may_share_no_memory(opened):
    asset, memory = opened(scale, tuple(torch.ones(3, 3))), np.ones(6, np.float32)
    other, tensor = np.ones(3, np.float32), torch.ones(3)
    for given in [(memory[:3], memory[:3], other), (memory[2:5], other, memory[:3]), (tensor, tensor.numpy(), other)]:
        with pytest.raises(InputError, match="written to by the model, but shares memory with input"):
            asset.run(*given)
    with pytest.raises(InputError, match="its elements share memory"):
        asset.run(torch.ones(1).expand(3), other, other)
    assert memory.sum() == 6


def test_inputs_may_interleave_or_share_memory_that_is_only_read(opened):
    asset, ours, theirs = opened(scale, tuple(torch.ones(3, 3))), np.arange(6, dtype=np.float32), torch.arange(6.0)
    got = asset.run(ours[::2], ours[1::2], ours[1::2])
    assert_same([*got.values(), ours], arrays((scale(theirs[::2], theirs[1::2], theirs[1::2]), theirs)))


@pytest.mark.parametrize(
    "views", [lambda x: (x[:3],) * 3, lambda x: (x[:3], x[1:], x[:3]), lambda x: (x[1:], x[:3], x[1:])]
)
def test_examples_that_share_memory_give_separate_inputs(views, tmp_path):
    tracemark.Converter().add_pytorch_module(Function(scale), views(torch.ones(4))).convert().save_asset(
        tmp_path / "m.tmk"
    )
    given = tuple(torch.randn(3, 3))
    got = Model.open(tmp_path / "m.tmk").run(*input_arrays(given))
    assert_same(list(got.values()), arrays(scale(*given)))


def test_an_example_that_is_a_buffer_is_an_input_of_its_own(tmp_path):
    module = Buffered(torch.zeros(3), lambda kept, x: kept.add_(1) * x)
    tracemark.Converter().add_pytorch_module(module, (module.kept,)).convert().save_asset(tmp_path / "m.tmk")
    asset, x = Model.open(tmp_path / "m.tmk"), torch.randn(3)
    for step in (1, 2):
        assert_same(list(asset.run(x).values()), arrays(step * x))
    with pytest.raises(ConversionError, match="the module's own"):
        tracemark.Converter().add_exported_program(torch.export.export(module, (module.kept,))).convert()


def test_reshaping_a_written_buffer_in_place_is_refused():
    assert_refused(Buffered(torch.rand(2, 2), lambda kept, x: kept.add_(x).t_() + 0), (torch.ones(2),), "in place")


def test_state_shares_no_memory_with_inputs_or_outputs(opened):
    asset = opened(Buffered(torch.zeros(3), lambda kept, x: (kept + 0, kept.copy_(x), kept, x)), (torch.ones(3),))
    x = np.ones(3, np.float32)
    outputs = list(asset.run(x).values())
    for array in (x, *outputs, *asset.state.values()):
        array += 1
    assert_same([*outputs, asset.state["kept"]], [np.full(3, value, np.float32) for value in (1, 2, 2, 2, 1)])


def test_a_tensor_that_out_has_filled_cannot_be_resized_through_a_view():
    def model(x):
        filled = torch.add(x, 1, out=x.new_empty(0))
        torch.add(x, 2, out=filled.unsqueeze(0))
        return filled

    with pytest.raises(ConversionError, match="resizes an out= tensor"):
        convert(model, (torch.randn(5, 4),))


@pytest.mark.parametrize("copy", [lambda x: x.T.contiguous(), lambda x: x.T.reshape(-1)])
def test_an_onnx_file_checks_the_range_in_which_an_op_copies(copy, tmp_path):
    model, shapes = Function(lambda x: copy(x).add_(1)), (({0: torch.export.Dim("n", min=2, max=99)},),)
    program = tracemark.Converter().add_pytorch_module(model, (torch.randn(5, 4),), dynamic_shapes=shapes).convert()
    program.save_onnx(tmp_path / "model.onnx")
    session, x = onnx_session(tmp_path / "model.onnx"), torch.randn(2, 4)
    assert_same(run_onnx(session, [x.numpy()]), arrays(model(x)))
    with pytest.raises(Exception, match="Reshape node"):
        run_onnx(session, [x[:1].numpy()])
