"""A stored decoder keeps its sliding window, its int8 cache and its input for several logits.

windowed_decoder/ has a tiny Gemma with random weights, and eager's logits for the last four of `IDS`. It never changes.
"""

from pathlib import Path

import numpy as np
import pytest

from tests.runtime.text.test_proposals import logits_of
from tracemark.runtime import Model
from tracemark.runtime.onnxruntime.releases import is_before
from tracemark.runtime.text.decoder import Decoder

FOLDER = Path(__file__).with_name("windowed_decoder")
IDS = (np.arange(200) * 7 % 95 + 5)[None]


@pytest.mark.skipif(is_before("1.32"), reason="this ONNX Runtime may have no int8 cache")
def test_it_drops_old_codes_and_gives_the_logits_of_four_positions():
    with Model.open(FOLDER / "model.tmk", threads=1) as model:
        decoder = Decoder(session := model.new_session(), "main")
        logits_of(decoder.logits(IDS[:, :196]))
        got = logits_of(decoder.verify(IDS[:, :197], IDS[0, 197:]))
        keys = session.state["past_key_0"]
    # The codes round the logits, which reach 2.6, by up to 0.03.
    np.testing.assert_allclose(got, np.load(FOLDER / "eager.npy"), atol=0.05)
    assert keys.dtype == np.int8 and not keys[:, :, :192].any() and keys[:, :, 192:].any()
