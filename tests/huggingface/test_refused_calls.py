"""Calls to a generator that have no right answer are refused, and leave its session as it was."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.helpers.huggingface import save_tiny
from tests.helpers.parity import onnx_session
from tracemark import ExecutionError, InputError, TracemarkError, TracemarkWarning
from tracemark.huggingface import from_pretrained
from tracemark.runtime import Model

CAUSAL = "AutoModelForCausalLM"
CLOSE = {"rtol": 1e-3, "atol": 1e-4}
LIMIT = 12
IDS = np.arange(5, 45).reshape(2, 20)


def converted(folder, model_type, head=CAUSAL, **settings):
    eager, program = save_tiny(folder, model_type, head, **settings), from_pretrained(str(folder)).convert()
    program.save_asset(folder / "model.tmk")
    return eager, program, Model.open(folder / "model.tmk", threads=1)


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    """A model with long rotary scaling, its asset, and a session of its ONNX file."""
    folder = tmp_path_factory.mktemp("phi")
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "head_dim": 8, "num_hidden_layers": 1}
    eager, program, model = converted(
        folder, "phi3", rope_parameters=rope, original_max_position_embeddings=LIMIT, **sizes
    )
    program.save_onnx(folder / "model.onnx")
    return eager, model, onnx_session(folder / "model.onnx")


def last_logits(eager, ids):
    return eager(torch.from_numpy(ids)).logits[:, -1].detach()


def step(session, start, end):
    return session.run(IDS[:, start:end], np.ones_like(IDS[:, :end]))["logits"]


def empty_states(session, rows):
    def shape(spec):
        return [rows if size == "batch" else size if isinstance(size, int) else 0 for size in spec.shape]

    return {
        spec.name: np.zeros(shape(spec), np.int64 if "int" in spec.type else np.float32)
        for spec in session.get_inputs()
    }


@pytest.mark.parametrize("last_row", [[1, 1, 0], [0, 0, 0]])
def test_a_row_that_ends_in_padding_is_refused(phi, last_row):
    eager, model, file = phi
    session, given = model.new_session(), {"input_ids": IDS[:, :3], "attention_mask": np.array([[1, 1, 1], last_row])}
    with pytest.raises(ExecutionError, match="pad prompts on the left"):
        session.run(**given)
    np.testing.assert_allclose(step(session, 0, 3), last_logits(eager, IDS[:, :3]), **CLOSE)
    with pytest.raises(Exception, match="Reshape node"):
        file.run(None, empty_states(file, 2) | given)


def test_padding_between_two_prompts_takes_no_positions(phi):
    eager, model, _ = phi
    session, mask = model.new_session(), np.array([[1] * 7, [0, 1, 1, 0, 0, 1, 1]])
    session.run(IDS[:, :3], mask[:, :3])
    got = session.run(IDS[:, 3:7], mask)["logits"]
    np.testing.assert_allclose(got[1:], last_logits(eager, IDS[1:, [1, 2, 5, 6]]), **CLOSE)


@pytest.mark.parametrize("length", [1, 3, 5])
def test_the_mask_covers_the_cache_and_the_new_tokens(phi, length):
    session = phi[1].new_session()
    step(session, 0, 3)
    with pytest.raises(InputError, match="attention_mask"):
        session.run(IDS[:, 3:4], np.ones((2, length), np.int64))


def test_a_cache_does_not_cross_the_length_at_which_the_rotation_changes(phi):
    eager, model, _ = phi
    session = model.new_session()
    for start, end in [(0, LIMIT - 1), (LIMIT - 1, LIMIT)]:
        np.testing.assert_allclose(step(session, start, end), last_logits(eager, IDS[:, :end]), **CLOSE)
    with pytest.raises(ExecutionError, match=f"beyond {LIMIT} tokens.*give all the tokens in one call"):
        step(session, LIMIT, LIMIT + 1)
    session.reset()
    for start, end in [(0, LIMIT + 1), (LIMIT + 1, LIMIT + 2), (LIMIT + 2, 20)]:
        np.testing.assert_allclose(step(session, start, end), last_logits(eager, IDS[:, :end]), **CLOSE)


def test_dynamic_rotary_scaling_is_refused_from_the_length_at_which_it_starts(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    ids, mask = np.tile(IDS, 5), np.ones((2, 100), np.int64)
    with pytest.warns(TracemarkWarning, match=r"modeling_rope_utils\.py"):
        eager, _, model = converted(
            tmp_path, "llama", rope_parameters=rope, num_hidden_layers=1, max_position_embeddings=99
        )
    session = model.new_session()
    for start, end in [(0, 98), (98, 99)]:
        got = session.run(ids[:, start:end], mask[:, :end])["logits"]
        np.testing.assert_allclose(got, last_logits(eager, ids[:, :end]), **CLOSE)
    for refusing, start in [(session, 99), (model.new_session(), 0)]:
        with pytest.raises(ExecutionError, match=r"modeling_rope_utils\.py"):
            refusing.run(ids[:, start:], mask)


def test_decode_needs_a_source_of_its_own_batch(tmp_path):
    """Whisper's source has a fixed length, so its states are zeros, and not empty, before `encode`."""
    settings = {"max_source_positions": 4, "begin_suppress_tokens": None, "encoder_layers": 1, "decoder_layers": 1}
    eager, program, model = converted(tmp_path, "whisper", "AutoModelForSpeechSeq2Seq", **settings)
    for _ in range(2):
        with pytest.raises(ExecutionError, match="call encode first"):
            model["decode"].run(IDS[:, :1])
        model["encode"].run(torch.randn(2, eager.config.num_mel_bins, 8).numpy())
        for rows in (1, 3):
            with pytest.raises(InputError, match=r"state '\w+' has size 2 on axis 0"):
                model["decode"].run(np.full((rows, 1), 5))
        model["decode"].run(IDS[:, :1])
        model.reset()
    program.save_onnx(tmp_path / "decode.onnx", entrypoint_name="decode")
    file = onnx_session(tmp_path / "decode.onnx")
    with pytest.raises(Exception, match="Reshape node"):
        file.run(None, empty_states(file, 2) | {"decoder_input_ids": IDS[:, :1]})


@pytest.mark.parametrize("place", ["beside", "among"])
def test_an_adapter_without_its_config_is_never_left_out(place, tmp_path):
    factors = {f"model.layers.0.self_attn.v_proj.lora_{side}.weight": torch.ones(2, 2) for side in "AB"}
    save_tiny(tmp_path, "llama", CAUSAL, num_hidden_layers=1)
    if place == "among":
        save_file(load_file(tmp_path / "model.safetensors") | factors, tmp_path / "model.safetensors")
    else:
        save_file(factors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(TracemarkError, match=r"an adapter's weights .* no \w*config"):
        from_pretrained(str(tmp_path))
