"""Examples and dynamic shapes, in the forms that people give them."""

from collections import namedtuple

import onnx
import pytest
import torch
from torch import nn
from torch.export import AdditionalInputs, Dim, ShapesCollection

import tracemark
from tests.helpers.parity import Function, arrays, assert_same, input_arrays, onnx_session, run_onnx
from tracemark import ConversionError, Converter, UsageError
from tracemark.converter.capture.examples import prepare_examples
from tracemark.model_loading import load_converter

Pair = namedtuple("Pair", ["left", "right"])


class Mixed(nn.Module):
    def forward(self, x, extra=None, *rest, scale=1.0, **named):
        return [one * scale for one in (x, *rest, *named.values())]


def normal(*shapes):
    return tuple(torch.randn(shape) for shape in shapes)


@pytest.fixture
def converted(tmp_path):
    """Convert with the check on, compare with eager on the example and more, and return the shapes of the inputs."""

    def convert(module, example, shapes, *others):
        module = module if isinstance(module, nn.Module) else Function(module)
        Converter().add_pytorch_module(module, example, dynamic_shapes=shapes).convert().save_onnx(tmp_path / "m.onnx")
        session = onnx_session(tmp_path / "m.onnx")
        for trial in (example, *others):
            assert_same(run_onnx(session, input_arrays(trial)), arrays(module(*trial)))
        return [one.shape for one in session.get_inputs()]

    return convert


@pytest.mark.parametrize("size", [0, 1])
@pytest.mark.parametrize(
    ("dim", "name"), [("batch", "batch"), (Dim("n", max=5), "n"), (Dim.AUTO, "input_dim0"), (Dim.DYNAMIC, "input_dim0")]
)
def test_a_small_example_stays_dynamic(converted, size, dim, name):
    assert converted(nn.Linear(3, 2), normal((size, 3)), ({0: dim},), normal((5, 3))) == [[name, 3]]


@pytest.mark.parametrize("strict", [False, True])
def test_the_program_keeps_the_users_example_and_names(tmp_path, strict):
    example = normal((1, 3), (1, 2))
    module, shapes = Function(lambda x, y: (x + 1, y + 1)), ({0: "batch"}, {0: "batch"})
    torch.export.save(tracemark.export(module, example, dynamic_shapes=shapes, strict=strict), tmp_path / "m.pt2")
    program = tracemark.load(tmp_path / "m.pt2")
    torch.testing.assert_close(program.example_inputs[0], example)
    assert not module._forward_pre_hooks
    Converter().add_exported_program(program).convert().save_onnx(tmp_path / "m.onnx")
    inputs = onnx.load(tmp_path / "m.onnx").graph.input
    assert [one.type.tensor_type.shape.dim[0].dim_param for one in inputs] == ["batch", "batch"]


def test_derived_sizes_are_widened_with_their_root(converted):
    n = Dim("n")
    shapes = {0: n}, {0: n + 1}, {0: 2 * n}
    assert converted(lambda x, y, z: x + y[1:] + z[::2], normal(1, 2, 2), shapes, normal(4, 5, 8))[0] == ["n"]


@pytest.mark.parametrize("past", [0, 5])
def test_a_sum_of_sizes_grows_with_its_terms(converted, past):
    shapes = {0: "past"}, {0: "new"}, {0: "total"}
    converted(lambda x, y, mask: torch.cat([x, y]) * mask, normal(past, 1, past + 1), shapes, normal(3, 4, 7))


def test_a_size_that_is_small_after_a_slice_is_widened_further(converted):
    converted(lambda x: x[1:] * 2, normal((1, 3)), ({0: "n"},), normal((2, 3)), normal((9, 3)))


def test_auto_fixes_the_axes_that_must_be_one(converted):
    shapes = (dict.fromkeys(range(3), Dim.AUTO),)
    assert converted(nn.Conv1d(1, 2, 3), normal((1, 1, 8)), shapes, normal((3, 1, 9)))[0][1] == 1


def test_auto_fixes_an_axis_that_the_model_treats_apart(converted):
    with pytest.warns(tracemark.TracemarkWarning, match=r"axis 0 of args\[0\] is fixed at 1.*test_examples.py:\d+"):
        assert converted(lambda x: x + 1 if x.shape[0] == 1 else x * 2, normal((1, 3)), ({0: Dim.AUTO},)) == [[1, 3]]


def test_an_example_that_the_model_treats_apart_is_refused_with_the_line():
    module = Function(lambda x: x + 1 if x.shape[0] == 1 else x * 2)
    with pytest.raises(ConversionError, match=r"axis 0 of args\[0\] is 1 in the example.*test_examples.py:\d+"):
        tracemark.export(module, torch.ones(1, 3), dynamic_shapes=({0: "batch"},))


def test_a_string_takes_the_range_that_the_code_allows(converted):
    table = torch.randn(10)
    assert converted(lambda x: x + table[: x.shape[-1]], normal((2, 4)), ({-1: "n"},), normal((2, 9))) == [[2, "n"]]


def test_keywords_that_forward_collects_can_be_dynamic(tmp_path):
    x, y, z = normal(1, 1, 3)
    shapes = {"x": ["batch"], "y": ["batch"], "z": ["n"]}
    converter = Converter().add_pytorch_module(Mixed(), x, {"z": z, "scale": 2.0, "y": y}, dynamic_shapes=shapes)
    converter.convert().save_onnx(tmp_path / "m.onnx")
    inputs = onnx_session(tmp_path / "m.onnx").get_inputs()
    assert {one.name: one.shape for one in inputs} == {"x": ["batch"], "z": ["n"], "y": ["batch"]}


def test_collections_of_shapes_are_widened(converted):
    x, shapes, more = torch.randn(1, 3), ShapesCollection(), AdditionalInputs()
    shapes[x] = {0: Dim("batch")}
    more.add(normal((4, 3), (4, 3)))
    assert converted(torch.add, (x, x), shapes, normal((4, 3), (4, 3))) == [["batch", 3]] * 2
    converted(torch.add, (x, x), more, normal((5, 3), (5, 3)))


def test_a_factory_can_return_a_bare_tensor(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "bare.py").write_text("import torch\ndef make(): return torch.nn.ReLU(), torch.ones(1), {0: 'batch'}")
    load_converter("bare:make").convert().save_onnx(tmp_path / "m.onnx")
    assert onnx_session(tmp_path / "m.onnx").get_inputs()[0].shape == ["batch"]


X, N = torch.ones(2, 3), {0: "n"}


@pytest.mark.parametrize(
    ("args", "kwargs", "shapes", "expected"),
    [
        (X, None, N, [(0, 0)]),
        ([X, X], None, [N], [(0, 0)]),
        ((X, X), None, {"extra": {-2: "n"}, "scale": None}, [(1, 0)]),
        ((X, X), None, (None, ("n", 3), None), [(1, 0)]),
        ((X, None, X, X), None, (None, None, None, N), [(3, 0)]),
        ((X, None, X, X), None, (None, None, (None, N)), [(3, 0)]),
        ((X, None, X, X), None, (None, None, ("n", None)), [(2, 0)]),
        ((X, None, X, X), None, {"rest": [N]}, [(2, 0)]),
        ((X,), {"a": X, "b": X}, (None, None, N), [(2, 0)]),
        ((X,), {"a": X, "b": X}, (None, {"b": N}), [(2, 0)]),
        ((X,), {"a": X, "b": X}, {"named": {"a": N}}, [(1, 0)]),
        ((X, {"a": X, "b": [X, X]}), None, {"extra": {"b": (None, N)}}, [(3, 0)]),
        ((Pair(X, X), 2), None, ({"right": N}, "n"), [(1, 0), (2, None)]),
    ],
)
def test_each_form_finds_its_axes(args, kwargs, shapes, expected):
    assert [(one.input, one.axis) for one in prepare_examples(Mixed(), args, kwargs, shapes).axes] == expected


def test_a_list_is_one_argument_if_forward_takes_only_one():
    assert len(prepare_examples(nn.Identity(), [X, X]).args) == 1


@pytest.mark.parametrize(
    ("args", "shapes", "message"),
    [
        ((), None, "does not fit Mixed.forward"),
        ({"x": X}, None, "as kwargs"),
        (X, "batch", "must be a tuple with an item for each argument"),
        (X, {"y": N}, "names 'y', but the example's arguments are x"),
        (X, (N, N), "has 2 items"),
        (X, ({2: "n"},), r"axis 2 of x, whose shape is \(2, 3\)"),
        (X, ({0: "n", -2: "m"},), "twice"),
        (X, (["n"],), "an item for every axis"),
        (X, ({0: 1.5},), "give a name"),
        (X, ({0: 4},), "fixes axis 0 of x at 4"),
        (X, (("n", "n"),), "both go by 'n', but are 2 and 3"),
        (X, ({0: Dim("n", min=3)},), "outside the range"),
        (X, ({1: 2 * Dim("n")},), r"not of the form 2\*n"),
        (X[:1], ({0: Dim("n", max=1)},), "so low a max"),
        ((X, 1.5), (None, N), "only tensors and ints"),
        ((X, 2), (None, Dim("n")), "cannot have a named Dim"),
        (([X],), ([N, N],), r"a list with the items \[0\]"),
    ],
)
def test_a_bad_specification_is_explained(args, shapes, message):
    with pytest.raises(UsageError, match=message):
        tracemark.export(Mixed(), args, dynamic_shapes=shapes)
