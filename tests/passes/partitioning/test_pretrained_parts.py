import pytest
import torch

from tests.helpers.parity import arrays, assert_same
from tests.helpers.parts import loaded
from tests.helpers.pretrained import converted, workload
from tracemark.partitioning import ByCut, BySize

BUDGET = 48_000_000


@pytest.mark.pretrained
def test_minilm_in_parts_matches_eager():
    minilm = workload("minilm")
    program = converted("minilm").partition(ByCut({"layer": "model.encoder.layer.2"}), BySize(BUDGET))
    report = program.partition_report()
    assert report.entry_points["main"] == ("main_1_1", "main_1_2", "layer", "main_2")
    assert max(part.weight_bytes for part in report.parts.values()) <= BUDGET
    model = loaded(program)
    for sizes in minilm.others:
        given = minilm.inputs(*sizes)
        with torch.no_grad():
            assert_same(list(model.run(*given).values()), arrays(minilm.module(*given)), atol=1e-4)
