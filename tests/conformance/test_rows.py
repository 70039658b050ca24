"""Holds the proof of independent rows against the operator database, with each axis of an input as the rows."""

import pytest
import torch
from torch.export import Dim
from torch.testing._internal.common_methods_invocations import op_db

import tracemark
from tests.conformance.judge import Samples, entry_name
from tests.helpers.needs import swept_except
from tracemark.ir import interpreter

ENTRIES = {
    entry_name(one): one
    for one in op_db
    if one.supports_dtype(torch.float32, "cpu") and "empty" not in one.name and not one.name.startswith("sparse.")
}
QUICK = ("cumsum", "matmul", "take_along_dim")


def proofs(entry):
    """Yield the converted sample with the most elements, once for each axis along which it is proved independent."""
    torch.manual_seed(0)
    modules = (Samples(entry, [sample]) for sample in entry.sample_inputs("cpu", torch.float32))
    module = max(modules, key=lambda one: sum(min(x.numel(), 500) for x in one.example()), default=None)
    inputs = module.example() if module else ()
    for axis, size in enumerate(inputs[0].shape if inputs else ()):
        shapes = tuple({axis: Dim.AUTO} if one.shape[axis : axis + 1] == (size,) else None for one in inputs)
        try:
            exported = tracemark.export(module, tuple(map(torch.clone, inputs)), dynamic_shapes=(shapes,))
            converted = tracemark.Converter().add_exported_program(exported).convert()._module.entry_points["main"]
        except Exception:
            continue  # `python -m tests.conformance` judges what converts.
        signature = converted.signature()
        if signature.rows and size > 1 and not signature.conditions and all(size + 2 in one for one in signature.sizes):
            yield converted, inputs, size


def reordered(tensors, specs, rows, order):
    axes = map(rows.axis, specs)
    return [x if axis is None else x.index_select(axis, order) for x, axis in zip(tensors, axes, strict=True)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", swept_except(ENTRIES, QUICK))
def test_rows_that_are_proved_independent_can_be_shuffled_and_repeated(name):
    if not (found := list(proofs(ENTRIES[name]))):
        pytest.skip("no axis is proved independent")
    for entry, inputs, size in found:
        signature, order = entry.signature(), torch.tensor([size - 1, 0, size - 1, *range(1, size)])
        got = interpreter.run(entry.graph, reordered(inputs, signature.inputs, signature.rows, order))
        want = reordered(interpreter.run(entry.graph, inputs), signature.outputs, signature.rows, order)
        torch.testing.assert_close(list(got), want, rtol=1e-3, atol=1e-4, equal_nan=True)
