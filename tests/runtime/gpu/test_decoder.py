"""A decoder that is compiled for CUDA keeps its caches on the GPU, and grows them there."""

import numpy as np
import pytest
import torch

from tests.helpers.decoders import causal_model, with_cache_as_state
from tests.helpers.gpu import RealGpu, needs_cuda_provider
from tracemark.runtime import DeviceArray, Model


@pytest.mark.filterwarnings("ignore:.*computed in fp32 here")
@pytest.mark.parametrize(
    "machine",
    [pytest.param("simulated", marks=pytest.mark.sweep), pytest.param("real", marks=needs_cuda_provider.marks)],
)
def test_float16_caches_are_appended_to_in_place(machine, request, traffic, tmp_path):
    device = RealGpu() if machine == "real" else request.getfixturevalue("simulated")
    step = causal_model("llama", vocab_size=400)
    with_cache_as_state(step).convert(precision="fp16").save_asset(tmp_path / "m.tmk", provider="cuda")
    model, past, seen, buffers = Model.open(tmp_path / "m.tmk", providers=[device.provider()]), step.past(1, 0), 0, []
    traffic.take()  # The save ran the model to check it.
    for length in (5, 1, 121, 1, 1):
        ids, mask = torch.randint(5, 100, (1, length)), torch.ones(1, seen := seen + length, dtype=torch.long)
        with torch.no_grad():
            want, *past = step(ids, mask, past)
        logits = model.run(ids, mask)["output_0"]
        np.testing.assert_allclose(logits, want, rtol=2e-2, atol=2e-2)
        assert traffic.take() == (sorted([ids.nbytes, mask.nbytes, 8 * len(past)]), [logits.nbytes])
        buffers.append(model._state["past_0"].buffer)
    assert isinstance(buffers[0], DeviceArray) and [one.shape[2] for one in buffers] == [128, 128, 128, 256, 256]
    assert buffers[0] is buffers[2] and buffers[3] is buffers[4]
    np.testing.assert_allclose(np.stack(list(model.state.values())), torch.stack(past), rtol=2e-2, atol=2e-2)
