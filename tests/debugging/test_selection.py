import pytest

from tracemark.debugging import OperationRecord, Origin, Position, SourceLocation
from tracemark.debugging.selection import narrow, select
from tracemark.errors import UsageError

CALL = SourceLocation("pkg/model.py", 30, 9, 32, 10)


def operation(op_id, kind, torch_op, module, *stack):
    origin = Origin(torch_op, "node", module, "Layer", stack, Position.EXACT)
    return OperationRecord(op_id, f"{kind}_{op_id}", kind, (), (origin,), ())


OPERATIONS = [
    operation(0, "MatMul", "aten.linear.default", "layers.1.mlp", SourceLocation("pkg/layers.py", 7, 5, 7, 12), CALL),
    operation(1, "Add", "aten.add.Tensor", "layers.1", SourceLocation("pkg/layers.py", 7, 15, 7, 20), CALL),
    operation(2, "Add", "aten.linear.default", "layers.10.mlp", SourceLocation("pkg/my_layers.py", 7)),
    operation(3, "Relu", "aten.relu.default", "", SourceLocation("<cell 3>", 2)),
]


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ("layers.py:7", [0, 1]),
        ("pkg/layers.py:7", [0, 1]),
        ("/home/someone/pkg/layers.py:7", [0, 1]),
        ("C:\\code\\pkg\\layers.py:7", [0, 1]),
        ("other/layers.py:7", []),
        ("layers.py:8", []),
        ("layers.py:7:15", [1]),
        ("layers.py:7:12", []),
        ("my_layers.py:7:3", [2]),
        ("layers.py:1-7", [0, 1]),
        ("my_layers.py", [2]),
        ("model.py:31", [0, 1]),
        ("model.py:33", []),
        ("<cell 3>:2", [3]),
        ("layers.1", [0, 1]),
        ("layers.*.mlp", [0, 2]),
        ("layer", []),
        ("", [0, 1, 2, 3]),
        ("add", [1, 2]),
        ("aten.linear", [0, 2]),
    ],
)
def test_a_query_selects(query, wanted):
    assert [op.op_id for op in select(OPERATIONS, query)] == wanted


def test_filters_of_one_sort_add_up_and_different_sorts_narrow():
    assert narrow(OPERATIONS) == OPERATIONS
    assert narrow(OPERATIONS, modules=["layers.1", "layers.10"], kinds=["Add"]) == OPERATIONS[1:3]
    assert narrow(OPERATIONS, lines="layers.py:7", kinds="Add") == [OPERATIONS[1]]
    with pytest.raises(UsageError, match="not a place in the source"):
        narrow(OPERATIONS, lines=["layers.1"])


@pytest.mark.parametrize("filters", [{"lines": [3]}, {"kinds": 3}, {"modules": [None]}])
def test_a_filter_that_is_not_text_is_refused(filters):
    with pytest.raises(UsageError, match="is given as text"):
        narrow(OPERATIONS, **filters)
