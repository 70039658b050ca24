"""A stored proof about rows keeps its meaning. The files in proved_rows/ sum a row's embeddings, and never change."""

from pathlib import Path

import numpy as np
import pytest

from tracemark.runtime import Model
from tracemark.signatures.signature import Padding, Rows


@pytest.mark.parametrize("name", ["model.tmk", "model.onnx"])
def test_the_proof_is_read_whole_and_the_model_runs_without_its_padding(name):
    tokens, mask = np.zeros((2, 50_000), np.int64), np.zeros((2, 50_000), np.int64)
    tokens[0, :2], mask[0, :2], mask[1] = (1, 3), 1, 1
    with Model.open(Path(__file__).with_name("proved_rows") / name, threads=1) as model:
        assert model["main"].rows == Rows(("batch",), True, Padding(("length",), "mask", 0, 1), 16_000)
        assert model.run(tokens, mask)["output"].tolist() == [[8, 10], [0, 50_000]]
