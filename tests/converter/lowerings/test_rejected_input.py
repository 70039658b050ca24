"""Input for which eager raises an error is refused, at the line that it reaches."""

import math

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

import tracemark
from tests.helpers.parity import arrays, assert_same, convert, export, onnx_session, run_onnx
from tracemark.runtime import Model

ORT_ERRORS = (ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.RuntimeException)
X = torch.arange(20.0).view(4, 5).sin()
ROW, MATRIX, CHANCES = torch.tensor([0, 2, 1]), torch.tensor([[0, 1], [2, 3]]), torch.tensor([0.25, 0.5, 1.0])
PIVOTS, SQUARE = torch.tensor([1, 2, 3], dtype=torch.int32), torch.eye(3) + 0.1

# A function, an input that it takes, and values that it rejects as that input's last element.
CASES = {
    "embedding": (lambda i: F.embedding(i, X), ROW, (-1, -4, 4)),
    "embedding-int32": (lambda i: F.embedding(i, X), ROW.int(), (-1, 4)),
    "embedding_bag": (lambda i: F.embedding_bag(i, X), MATRIX, (-1, 4)),
    "offsets": (lambda i: F.embedding_bag(ROW, X, i), torch.tensor([0, 2]), (-1, 4)),
    "first-offset": (lambda i: F.embedding_bag(ROW, X, i), torch.tensor([0]), (1,)),
    "gather": (lambda i: X.gather(0, i), MATRIX, (-1, 4)),
    "index_select": (lambda i: X.index_select(1, i), ROW, (-1, 5)),
    "index_select-0d": (lambda i: X[0, 0].index_select(0, i), torch.tensor([0]), (-1, 1)),
    "take_along_dim": (lambda i: X.take_along_dim(i), ROW, (-1, 20)),
    "scatter": (lambda i: X.scatter(0, i, 1.0), MATRIX, (-1, 4)),
    "scatter_reduce": (lambda i: X.scatter_reduce(0, i, X, "amax"), MATRIX, (-1, 4)),
    "index_add": (lambda i: X.index_add(0, i, X[:3]), ROW, (-1, 4)),
    "index_copy": (lambda i: X.index_copy(0, i, X[:3]), ROW, (-1, 4)),
    "cross_entropy": (lambda i: F.cross_entropy(X[:3], i), torch.tensor([-100, 4, 0]), (-1, 5)),
    "multi_margin": (lambda i: F.multi_margin_loss(X[:3], i), ROW, (-1, 5)),
    "multilabel_margin": (lambda i: F.multilabel_margin_loss(X[0, :3], i), torch.tensor([0, -1, 1]), (-2, 3)),
    "one_hot": (lambda i: F.one_hot(i, 3), ROW, (-1, 3)),
    "max_unpool": (lambda i: F.max_unpool1d(X[:2, :2], i, 2), MATRIX, (-1, 4)),
    "sorter": (lambda i: torch.searchsorted(X[0, :3], X[1], sorter=i), torch.arange(3), (-1, 3)),
    "repeats": (lambda i: torch.repeat_interleave(i, output_size=3), ROW, (-1, 0, 2)),
    "pivots": (lambda i: torch.linalg.lu_solve(SQUARE, i, X[:3]), PIVOTS, (0, 4)),
    "floor_divide": (lambda i: 7 // i, ROW + 1, (0,)),
    "remainder": (lambda i: 7 % i, (ROW + 1).to(torch.int8), (0,)),
    "fmod": (lambda i: torch.fmod(i + 5, i), (ROW + 1).int(), (0,)),
    "python-division": (lambda i: X * (7 / i.item()), torch.tensor(2), (0,)),
    "python-root": (lambda i: X * torch.sym_sqrt(i.item()), torch.tensor(2.0), (-1,)),
    "python-floor": (lambda i: X * math.floor(i.item()), torch.tensor(2.5), (math.inf, math.nan)),
    "binary_cross_entropy": (lambda p: F.binary_cross_entropy(p, CHANCES), CHANCES, (-0.5, 1.5, math.nan)),
    "bernoulli": (lambda p: torch.bernoulli(p)[-1], CHANCES, (-0.5, 1.5, math.nan)),
    "normal": (lambda p: torch.normal(CHANCES, p), torch.zeros(3), (-0.5, math.nan)),
    "eigvalsh": (torch.linalg.eigvalsh, SQUARE, (math.nan,)),
}
# Here eager counts a negative index from the end.
FROM_END = {
    "subscript": lambda i: X[i],
    "two-subscripts": lambda i: X[i, i],
    "index_put": lambda i: X.index_put((i,), torch.tensor(1.0)),
    "index_fill": lambda i: X.index_fill(0, i, 1.0),
    "take": lambda i: X[:, 0].take(i),
}
CASES |= {name: (function, torch.tensor([0, -4, -1]), (-5, 4)) for name, function in FROM_END.items()}


def ending_in(tensor, value):
    changed = tensor.clone()
    changed.view(-1)[-1] = value
    return changed


def saved(program, folder):
    program.save_onnx(folder / "model.onnx")
    program.save_asset(folder / "model.tmk")
    return onnx_session(folder / "model.onnx"), Model.open(folder / "model.tmk", threads=1)


def assert_refused(session, asset, given, line=""):
    with pytest.raises(tracemark.ExecutionError, match=line or None):
        asset.run(*arrays(given))
    with pytest.raises(ORT_ERRORS):
        run_onnx(session, arrays(given))


@pytest.mark.parametrize("name", CASES)
def test_what_eager_rejects_is_refused(name, tmp_path):
    function, good, rejected = CASES[name]
    session, asset = saved(convert(function, (good,)), tmp_path)
    assert_same(list(asset.run(*arrays(good)).values()), arrays(function(good)))
    assert_same(run_onnx(session, arrays(good)), arrays(function(good)))
    line = f"test_rejected_input.py:{function.__code__.co_firstlineno}:" if hasattr(function, "__code__") else ""
    for bad in (ending_in(good, value) for value in rejected):
        with pytest.raises((RuntimeError, IndexError, ArithmeticError, ValueError)):
            function(bad)
        assert_refused(session, asset, bad, line)


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4", "fp8", "int8-dynamic"])
@pytest.mark.filterwarnings("ignore:.*computed in fp32 here")
def test_an_id_outside_a_table_is_refused_in_every_precision(precision, tmp_path):
    exported = export(torch.nn.Embedding(256, 128), (ROW,))
    session, asset = saved(tracemark.Converter().add_exported_program(exported).convert(precision=precision), tmp_path)
    assert np.any(asset.run([0, 1, 255])["output"][-1])
    for bad in (-1, 256, -257):
        assert_refused(session, asset, ending_in(ROW, bad), "aten.embedding")


def test_no_indices_are_no_fault(tmp_path):
    session, asset = saved(convert(lambda i: F.embedding(i, X), (ROW,), [(0,)]), tmp_path)
    assert asset.run(ROW[:0].numpy())["output"].shape == run_onnx(session, arrays(ROW[:0]))[0].shape == (0, 5)


@pytest.mark.parametrize(
    "function", [torch.max, lambda x: x.amin(0), lambda x: x.aminmax(dim=0), lambda x: x.norm(math.inf)]
)
def test_there_is_no_extreme_of_an_empty_axis(function, tmp_path):
    session, asset = saved(convert(function, (X,), [(0,)]), tmp_path)
    assert_same(list(asset.run(X[:1].numpy()).values()), arrays(function(X[:1])))
    with pytest.raises(tracemark.InputError, match="size 0"):
        asset.run(X[:0].numpy())
    with pytest.raises(ORT_ERRORS):
        run_onnx(session, arrays(X[:0]))


def count_checks(function, path):
    convert(function, (X, ROW), [(0,), (0,)]).save_onnx(path)
    return sum(node.op_type == "ReduceMin" for node in onnx.load(path).graph.node)


@pytest.mark.parametrize(
    "indices",
    [
        lambda x, i: torch.arange(x.shape[0]) + 2,
        lambda x, i: x.argmax(1),
        lambda x, i: x.topk(2, 1).indices[:, 1] * 2,
        lambda x, i: ROW,
        lambda x, i: i % 4,
        lambda x, i: i.clamp(min=0),
        lambda x, i: (i > 0).cumsum(0),
    ],
)
def test_indices_that_cannot_be_negative_are_not_checked(indices, tmp_path):
    assert count_checks(lambda x, i: F.embedding(indices(x, i), X), tmp_path / "model.onnx") == 0


@pytest.mark.parametrize(
    "indices",
    [
        lambda x, i: torch.arange(x.shape[0]) - 1,
        lambda x, i: i.abs(),
        lambda x, i: i.clamp(min=0) * 2,
        lambda x, i: (i.clamp(0, 200).to(torch.int8)).long(),
        lambda x, i: torch.where(i > 0, x.argmax(), -1),
    ],
)
def test_indices_that_can_be_negative_or_wrap_around_are_checked(indices, tmp_path):
    assert count_checks(lambda x, i: F.embedding(indices(x, i), X), tmp_path / "model.onnx") == 1
