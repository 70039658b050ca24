"""Whisper is told its task, and hears a clip, as in transformers."""

import numpy as np
import pytest
import torch
import transformers

from tests.helpers.huggingface import save_tiny, save_tokenizer
from tracemark import InputError, UsageError
from tracemark.huggingface import from_pretrained
from tracemark.runtime import Model
from tracemark.runtime.onnxruntime.releases import is_before
from tracemark.runtime.text.speech import spectrogram

CLIPS = [np.random.default_rng(seed).uniform(-1, 1, count).astype(np.float32) for seed, count in enumerate((9000, 500))]
SETTINGS = {
    "decoder_start_token_id": 100,
    "lang_to_id": {f"<|{code}|>": 101 + index for index, code in enumerate(("en", "fr", "de", "es", "it"))},
    "task_to_id": {"transcribe": 110, "translate": 111},
    "no_timestamps_token_id": 119,
    "forced_decoder_ids": [[1, None], [2, 110]],
    "suppress_tokens": [*range(40), *range(100, 120)],
    "begin_suppress_tokens": list(range(40, 90)),
    "is_multilingual": True,
    "eos_token_id": 2,
    "pad_token_id": 2,
}


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder, layers = tmp_path_factory.mktemp("whisper"), {"encoder_layers": 1, "decoder_layers": 1}
    eager = save_tiny(folder, "whisper", "AutoModelForSpeechSeq2Seq", max_source_positions=50, **layers)
    eager.generation_config = transformers.GenerationConfig(**SETTINGS)
    (extractor := transformers.WhisperFeatureExtractor(chunk_length=1)).save_pretrained(folder)
    eager.generation_config.save_pretrained(folder)
    save_tokenizer(folder)
    from_pretrained(folder).convert().save_asset(folder / "m.tmk")
    return Model.open(folder / "m.tmk", threads=1), eager, extractor(CLIPS, sampling_rate=16_000).input_features


@pytest.mark.parametrize("bins", [80, 128])
def test_the_spectrogram_is_that_of_transformers(bins):
    extractor = transformers.WhisperFeatureExtractor(bins, chunk_length=1)
    clip = np.sin(np.linspace(0, 70, 12_345) ** 2)
    wanted = extractor(clip, sampling_rate=16_000).input_features[0]
    np.testing.assert_allclose(spectrogram(clip, extractor.to_dict()), wanted, atol=1e-4)


@pytest.mark.parametrize(
    "task", [{}, {"language": "fr"}, {"task": "translate"}, {"language": "de", "task": "translate"}]
)
def test_forced_and_suppressed_tokens(whisper, task):
    model, eager, features = whisper
    wanted = eager.generate(torch.tensor(features), max_new_tokens=6, use_cache=True, **task).tolist()
    assert model.generate(features, 6, return_ids=True, **task) == wanted
    assert model.generate(CLIPS, 6, return_ids=True, **task) == wanted
    assert model.generate(features[0], 6, **task).split() == [f"w{one}" for one in wanted[0]]


def test_a_clip_may_have_an_axis_of_one_channel(whisper):
    wanted = whisper[0].generate(CLIPS[0], 6)
    assert [whisper[0].generate(clip, 6) for clip in (CLIPS[0][None], CLIPS[0][:, None])] == [wanted] * 2


def test_what_it_cannot_hear_is_refused(whisper):
    for prompt, message in (
        ("w5", "does not read text"),
        (np.zeros(9, np.int16), "given int16.*floats"),
        (np.full(9, 900.0), "reaches 900.*divide"),
        (np.full(9, np.nan), "reaches nan"),
        (np.zeros(0), "is empty"),
        (np.zeros((900, 2)), "must be mono"),
        (np.zeros((2, 900)), "must be mono"),
        (np.zeros(16_001), "1 sec"),
    ):
        with pytest.raises(InputError, match=message):
            whisper[0].generate(prompt)
    with pytest.raises(UsageError, match="de, en, es, fr, it"):
        whisper[0].generate(CLIPS[0], language="klingon")


def test_no_threads_spin_on_for_long_and_only_the_decoders_do_at_all(whisper):
    encode, decode = (whisper[0]._pipeline(name).whole.session.get_session_options() for name in ("encode", "decode"))
    assert encode.get_session_config_entry("session.force_spinning_stop") == "1"
    key = "session.force_spinning_stop" if is_before("1.26") else "session.intra_op.spin_duration_us"
    assert int(decode.get_session_config_entry(key)) in range(1, 1001)
