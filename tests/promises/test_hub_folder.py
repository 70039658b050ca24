"""A stored hub folder opens for ever. The one in hub_folder/ holds a tiny BERT classifier, and is never changed."""

from pathlib import Path

import numpy as np

from tracemark.bundles import verify
from tracemark.debugging import explain
from tracemark.runtime import Model

FOLDER = Path(__file__).with_name("hub_folder")
EAGER_LOGITS = [[0.2395717, -0.1490906]]


def test_it_verifies_runs_and_leads_to_its_source():
    assert verify(FOLDER).format == "hub"
    with Model.open(FOLDER) as model:
        np.testing.assert_allclose(model.run([[5, 6, 7]], [[1, 1, 1]], [[0, 0, 0]])["logits"], EAGER_LOGITS, atol=1e-5)
        assert model.files["config"] == FOLDER / "config.json"
    assert "modeling_bert.py" in str(explain(FOLDER, "logits"))
