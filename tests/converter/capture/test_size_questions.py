"""Python that asks about a size which tracing takes to be 2 or more, and the ranges that an ONNX file checks."""

from operator import truth

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import tracemark
from tests.helpers.parity import DYNAMIC, Function, arrays, assert_matches, convert, export, onnx_session, run_onnx
from tracemark import Converter, InputError
from tracemark.runtime import Model


def saved(program, folder):
    program.save_asset(folder / "m.tmk")
    program.save_onnx(folder / "m.onnx")
    return Model.open(folder / "m.tmk"), onnx_session(folder / "m.onnx")


def asserting(x):
    assert x.shape[0] > 1
    return x + 1


def counting_on_the_side(x):
    if x.shape[0] > 1:
        x.add_(1)
    return x.new_ones(2)


@pytest.mark.parametrize(
    ("function", "refused"),
    [
        (lambda x: x - x.mean(0) if x.shape[0] > 1 else x, {0, 1}),
        (lambda x: x * 2 if x.shape[0] == 1 else x * 3, {1}),
        (lambda x: x * 2 if x.size(0) in (0, 1) else x * 3, {1}),
        (lambda x: x.sum(0) if x.shape[0] else x.new_ones(3), {0}),
        (lambda x: x.sum() if x.numel() > 0 else x.new_ones(()), {0}),
        (lambda x: x * 2 if x.shape == (1, 3) else x * 3, {1}),
        (lambda x: x * 2 if x.shape[0] / 4 < 0.3 else x * 3, {1}),
        (lambda x: (x.sum(0) + 1) / max(x.shape[0], 1), set()),
        (lambda x: x.sum(0) + min(x.shape[0], 1), set()),
        # No example's data would show this one.
        (lambda x: x.clamp(max=1e6) if x.shape[0] > 1 else x, {1}),
        (asserting, {0, 1}),
        (lambda x: (x > 0).mul_(2) if x.shape[0] == 0 else x > 0, {0}),
        (counting_on_the_side, {1}),
    ],
)
def test_a_size_at_which_python_goes_another_way_is_refused_with_the_line(function, refused, tmp_path):
    model, session = saved(convert(function, (torch.zeros(4, 3),), [(0,)]), tmp_path)
    for size in range(4):
        x = torch.rand(size, 3)
        try:
            got = model.run(x.numpy().copy())["output"]
        except InputError as error:
            assert size < 2 and "test_size_questions.py" in str(error)
            with pytest.raises(Exception, match="Reshape node"):
                run_onnx(session, arrays(x))
        else:
            assert size not in refused
            torch.testing.assert_close(torch.from_numpy(got), function(x))


def test_the_other_side_of_a_branch_may_ask_about_another_size(tmp_path):
    for function in (
        lambda x: x * 2 if x.shape[0] == 1 and x.shape[1] > 100 else x * 3,
        lambda x: x * 2 if x.shape[0] == 1 and x.shape[1] == 1 else x * 3,
    ):
        model, _ = saved(convert(function, (torch.ones(4, 5),), [(0, 1)]), tmp_path)
        assert model.run(torch.ones(2, 1))["output"].tolist() == [[3], [3]]
        with pytest.raises(InputError, match="!= 1"):
            model.run(torch.ones(1, 1))


def test_a_question_about_two_sizes_at_once(tmp_path):
    model, _ = saved(convert(lambda x: x / 2 if x.numel() == 1 else x, (torch.ones(4, 5),), [(0, 1)]), tmp_path)
    assert model.run(torch.ones(1, 2))["output"].tolist() == [[1, 1]]
    with pytest.raises(InputError, match=r"test_size_questions\.py"):
        model.run(torch.ones(1, 1))


def test_a_question_about_a_computed_size(tmp_path):
    def function(x):
        pooled = F.avg_pool1d(x, 8)
        # `truth` forces the test, of which a plain `if` would keep both sides.
        return pooled if truth(pooled.shape[1] == 1) else pooled - pooled.mean()

    model, _ = saved(convert(function, (torch.ones(2, 40),), [(1,)]), tmp_path)
    assert model.run(torch.ones(2, 16))["output"].tolist() == [[0, 0]] * 2
    with pytest.raises(InputError, match="// 8"):
        model.run(torch.ones(2, 11))


def test_a_branch_on_a_computed_size_keeps_both_sides():
    def function(x):
        pooled = F.avg_pool1d(x, 8)
        return pooled if pooled.shape[1] == 1 else pooled - pooled.mean()

    assert_matches(function, *[(torch.randn(2, n),) for n in (40, 16, 11)], dynamic=[(1,)])


def test_a_check_of_the_data_does_not_rule_out_an_empty_cache():
    def function(x, past):
        assert x.isfinite().all()
        return torch.cat([past, x]) if truth(past.numel()) else x.clone()

    assert_matches(function, *[(torch.randn(2, 3), torch.randn(n, 3)) for n in (4, 1, 0)], dynamic=[(), (0,)])


def test_a_branch_on_the_data_that_only_an_empty_cache_reaches_rules_it_out(tmp_path):
    def function(x, past):
        if truth(past.numel()):
            return torch.cat([past, x])
        return -x if x.sum() > 0 else x.clone()

    model, _ = saved(convert(function, (torch.ones(2, 3), torch.ones(4, 3)), [(), (0,)]), tmp_path)
    with pytest.raises(InputError, match="!= 0"):
        model.run(torch.ones(2, 3), torch.ones(0, 3))


def masked_attention(q, k, mask):
    return F.scaled_dot_product_attention(q, k, k, mask, is_causal=q.shape[2] > 1 and mask is None)


def with_cache(q, k, past):
    k = k.transpose(1, 2)
    if past.shape[2] > 0:
        k = torch.cat([past, k], 2)
    return F.scaled_dot_product_attention(q, k, k) * torch.tensor(2.0), k


def test_sizes_of_0_and_1_work_where_the_answer_changes_nothing():
    steps = [(torch.randn(b, 2, n, 4), torch.randn(b, 2, 6, 4), torch.rand(n, 6)) for b, n in ((2, 3), (1, 1), (3, 1))]
    assert_matches(masked_attention, *steps, dynamic=[(0, 2), (0,), (0,)])
    steps = [(torch.randn(2, 2, 3, 4), torch.randn(2, 3, 2, 4), torch.randn(2, 2, past, 4)) for past in (5, 0, 1)]
    assert_matches(with_cache, *steps, dynamic=[(), (), (2,)])


def test_a_comparison_that_stays_in_the_graph_refuses_nothing():
    def function(x):
        n = x.shape[0]
        return torch.cond(n > 1, lambda y: y * 2, lambda y: y * 3, (x,)), x * torch.sym_max(n, 3), n > 1

    assert_matches(function, *[(torch.randn(n),) for n in (4, 1, 2)], dynamic=[(0,)])


def test_a_shortcut_that_is_kept_out_of_exports_refuses_nothing():
    def function(x):
        return x[0] if x.shape[0] == 1 and not torch.compiler.is_exporting() else x.mean(0)

    assert_matches(function, (torch.randn(4, 3),), (torch.randn(1, 3),), dynamic=[(0,)])


@pytest.mark.parametrize("how", ["strict", "saved", "inside cond"])
def test_the_question_is_found_and_kept(how, tmp_path):
    def asks(x):
        return x * 2 if x.shape[0] == 1 else x * 3

    function = (lambda x: torch.cond(x.sum() > 0, asks, torch.neg, (x,))) if how == "inside cond" else asks
    program = export(function, (torch.ones(4),), [(0,)], strict=how == "strict")
    if how == "saved":
        torch.export.save(program, tmp_path / "m.pt2")
        program = torch.export.load(tmp_path / "m.pt2")
    model, _ = saved(Converter().add_exported_program(program).convert(), tmp_path)
    assert model.run(torch.ones(2))["output"].tolist() == [3, 3]
    with pytest.raises(InputError, match=r"test_size_questions\.py"):
        model.run(torch.ones(1))


def test_a_layer_of_torch_that_rejects_one_value_is_refused(tmp_path):
    model, _ = saved(convert(nn.InstanceNorm1d(2), (torch.ones(3, 2, 4),), [(0, 2)]), tmp_path)
    assert model.run(torch.ones(1, 2, 2))["output"].shape == (1, 2, 2)
    with pytest.raises(InputError, match="size 1 on axis 2"):
        model.run(torch.ones(3, 2, 1))


@pytest.mark.parametrize(
    ("dim", "exporter", "least"),
    [
        (Dim("rows", min=2), tracemark.export, 2),
        (Dim("rows", min=2), torch.export.export, 2),
        (DYNAMIC(min=2), tracemark.export, 2),
        (Dim.AUTO(min=1), tracemark.export, 1),
        (Dim("rows", min=2) + 1, tracemark.export, 3),
        (Dim("rows"), tracemark.export, 0),
    ],
)
def test_a_minimum_that_the_user_gave_is_enforced(dim, exporter, least, tmp_path):
    program = exporter(nn.Linear(3, 2), (torch.ones(4, 3),), dynamic_shapes=({0: dim},))
    model, _ = saved(Converter().add_exported_program(program).convert(), tmp_path)
    assert model.run(torch.ones(least, 3))["output"].shape == (least, 2)
    if least:
        with pytest.raises(InputError, match="at least"):
            model.run(torch.ones(least - 1, 3))


def onnx_file(function, example, shapes, folder, exporter=tracemark.export):
    program = exporter(Function(function), example, dynamic_shapes=(shapes,))
    Converter().add_exported_program(program).convert().save_onnx(folder / "m.onnx")
    return onnx_session(folder / "m.onnx")


@pytest.mark.parametrize("exporter", [tracemark.export, torch.export.export])
@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x: x * 2 if x.shape[0] <= 8 else x * 3, 9),
        (lambda x: x * 2 if x.shape[0] >= 3 else x * 3, 2),
        (lambda x: x[:9] * 2, 10),
    ],
)
def test_an_onnx_file_checks_a_range_that_it_relies_on(function, bad, exporter, tmp_path):
    session = onnx_file(function, (torch.ones(4),), ({0: Dim("rows", min=3, max=8)},), tmp_path, exporter)
    assert run_onnx(session, arrays(torch.ones(8)))[0].tolist() == [2] * 8
    with pytest.raises(Exception, match="Reshape node"):
        run_onnx(session, arrays(torch.ones(bad)))


ROWS = Dim("rows")


@pytest.mark.parametrize(
    ("function", "dims", "good", "bad"),
    [
        (lambda a, b: a.sum() / a.shape[0] + b.sum() / b.shape[0], (ROWS, ROWS), (3, 3), (3, 6)),
        (lambda a, b: (a + 1, b.expand(2, b.shape[0])), (ROWS, ROWS), (3, 3), (3, 6)),
        (lambda a, b: a.expand_as(b) + 1, (ROWS, ROWS), (3, 3), (1, 6)),
        (lambda a, b: a + torch.zeros_like(b), (ROWS, ROWS), (3, 3), (1, 6)),
        (lambda a, b: a.sum() + b.sum() / b.shape[0], (ROWS, 2 * ROWS), (3, 6), (3, 8)),
        (lambda a, b: a.sum() + b.sum() * (b.shape[0] % 2), (None, 2 * ROWS), (4, 6), (4, 7)),
    ],
)
def test_an_onnx_file_checks_that_inputs_agree_where_it_relies_on_that(function, dims, good, bad, tmp_path):
    example = torch.ones(4), torch.ones(4 if dims[1] is ROWS else 8)
    session = onnx_file(function, example, tuple(dim and {0: dim} for dim in dims), tmp_path)
    given = list(map(torch.rand, good))
    for got, want in zip(run_onnx(session, arrays(given)), arrays(function(*given)), strict=True):
        torch.testing.assert_close(got, want)
    with pytest.raises(Exception, match="Reshape node"):
        run_onnx(session, arrays(list(map(torch.rand, bad))))


def test_an_onnx_file_gains_no_node_for_a_size_that_it_only_carries(tmp_path):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
    net, kinds = nn.Sequential(*layers).eval(), []
    for dim in (Dim("batch"), Dim("batch", min=2, max=8)):
        session = onnx_file(net, (torch.ones(4, 3, 8, 8),), ({0: dim},), tmp_path)
        kinds.append([node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node])
    assert kinds[0] == kinds[1] and "Reshape" not in kinds[0]
    assert run_onnx(session, arrays(torch.ones(9, 3, 8, 8)))[0].shape == (9, 2)

    session = onnx_file(lambda a, b: a.relu() + b, (torch.ones(4), torch.ones(4)), ({0: ROWS}, {0: ROWS}), tmp_path)
    assert [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node] == ["Relu", "Add"]


def test_an_export_without_guards_is_an_error_and_not_an_unchecked_model():
    program = export(lambda x: x + 1 if x.shape[0] % 2 else x, (torch.ones(4),), [(0,)])
    del program._guards_code
    with pytest.raises(AttributeError, match="_guards_code"):
        Converter().add_exported_program(program).convert()
