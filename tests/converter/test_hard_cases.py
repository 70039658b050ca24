import pytest
import torch

import tracemark
from tests.helpers.hard_cases import CASES
from tests.helpers.parity import arrays, assert_program_matches, assert_same, cloned
from tracemark.runtime import Model


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name, tmp_path):
    case = CASES[name]()
    exported = torch.export.export(case.module, cloned(case.example), dynamic_shapes=case.dynamic_shapes)
    program = tracemark.Converter().add_exported_program(exported).convert()
    if not name.startswith("stateful_"):
        assert_program_matches(program, case.module, case.trials)
        return
    program.save_asset(tmp_path / "m.tmk")
    model = Model.open(tmp_path / "m.tmk")
    for trial in case.trials:
        assert_same(list(model.run(*arrays(trial)).values()), arrays(case.module(*trial)))
