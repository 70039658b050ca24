import operator

import torch

from tracemark.converter.importer import lowering
from tracemark.converter.lowerings import LOWERINGS

ONLY_IN_2_13 = {"aten.cholesky"}
ONLY_IN_2_14 = {"aten.linalg_matrix_sqrth", "aten.linalg_polar"}


def test_the_built_in_lowerings_name_operators_that_exist():
    assert LOWERINGS
    assert (ONLY_IN_2_14 if torch.__version__ < "2.14" else ONLY_IN_2_13) >= lowering.MISSING_OPERATORS


def test_an_operator_that_torch_lacks_is_skipped_and_recorded(monkeypatch):
    monkeypatch.setattr(lowering, "LOWERINGS", table := {})
    monkeypatch.setattr(lowering, "MISSING_OPERATORS", missing := set())
    absent = {"aten.no_such_operator", "aten.add.no_such_overload", "higher_order.no_such_operator"}
    lowering.lowers(*absent, "aten.add.Tensor", "aten.sub", "example::later", operator.add)(lambda b, x, y: x)
    assert list(table) == [torch.ops.aten.add.Tensor, torch.ops.aten.sub, "example::later", operator.add]
    assert missing == absent
