"""A stored Triton repository opens for ever. The one in triton_repository/ keeps a sum, and is never changed."""

from pathlib import Path

import numpy as np

from tracemark.bundles import verify
from tracemark.debugging import explain
from tracemark.runtime import Model

FOLDER = Path(__file__).with_name("triton_repository")


def test_it_verifies_runs_and_leads_to_its_source():
    assert verify(FOLDER).format == "triton"
    with Model.open(FOLDER) as model:
        sums = [model.run(np.ones((1, length, 4), np.float32))["output_0"].tolist() for length in (2, 3)]
    assert sums == [[[2] * 4], [[5] * 4]]
    assert "cases.py" in str(explain(FOLDER, "output_0"))
