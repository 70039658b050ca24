import operator

import torch

from tracemark.converter.importer import lowering
from tracemark.converter.lowerings import LOWERINGS

ADDED_BY = {
    "2.13": {
        "aten._upsample_lanczos2d_aa",
        "torch_nn._linear_cross_entropy_batch_chunked",
        "torch_nn._linear_cross_entropy_batch_chunked_no_reduction",
    },
    "2.14": {"aten.linalg_matrix_sqrth", "aten.linalg_polar"},
}
REMOVED_IN_2_14 = {"aten.cholesky"}


def test_the_built_in_lowerings_name_operators_that_exist():
    assert LOWERINGS
    later = {name for release, names in ADDED_BY.items() if torch.__version__ < release for name in names}
    assert (later or REMOVED_IN_2_14) >= lowering.MISSING_OPERATORS


def test_an_operator_that_torch_lacks_is_skipped_and_recorded(monkeypatch):
    monkeypatch.setattr(lowering, "LOWERINGS", table := {})
    monkeypatch.setattr(lowering, "MISSING_OPERATORS", missing := set())
    absent = {"aten.no_such_operator", "aten.add.no_such_overload", "higher_order.no_such_operator"}
    lowering.lowers(*absent, "aten.add.Tensor", "aten.sub", "example::later", operator.add)(lambda b, x, y: x)
    assert list(table) == [torch.ops.aten.add.Tensor, torch.ops.aten.sub, "example::later", operator.add]
    assert missing == absent
