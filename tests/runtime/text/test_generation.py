"""`generate` gives the tokens that transformers does."""

import asyncio
import threading
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from tracemark import ExecutionError, InputError, TracemarkWarning, UsageError
from tracemark.runtime.onnxruntime.executor import Executor
from tracemark.runtime.text.sampling import Settings, next_token

PROMPTS = [[7, 9, 30], [50], [11, 12, 13, 14, 15, 16, 17]]


def expected(eager, ids, **settings):
    tokens = eager.generate(torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), use_cache=True, **settings)
    return tokens[0, 1 if eager.config.is_encoder_decoder else len(ids) :].tolist()


def words(ids):
    return " ".join(f"w{one}" for one in ids)


@pytest.fixture(params=["causal", "translator"])
def pair(request):
    return request.getfixturevalue(request.param)[:2]


@pytest.fixture
def given(monkeypatch):
    """The number of new tokens in each call of a causal model."""
    lengths, call = [], Executor._call
    monkeypatch.setattr(Executor, "_call", lambda *args: lengths.append(args[2]["input_ids"].shape[1]) or call(*args))
    return lengths


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 2},
        {"suppress_tokens": list(range(4, 120, 2)), "begin_suppress_tokens": list(range(60))},
        {"eos_token_id": list(range(40)), "min_new_tokens": 3},
        {"eos_token_id": list(range(40)), "min_length": 6},
        {"forced_bos_token_id": 8, "forced_eos_token_id": 9, "begin_suppress_tokens": list(range(100))},
        {"bad_words_ids": [[one] for one in range(3, 50)] + [[a, b] for a in range(50, 120, 3) for b in range(50, 99)]},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_greedy_tokens_alone_and_in_a_batch(pair, settings):
    model, eager = pair
    wanted = [expected(eager, ids, max_new_tokens=12, **settings) for ids in PROMPTS]
    assert model.generate(PROMPTS, max_new_tokens=12, **settings) == wanted
    assert model.generate(np.array(PROMPTS[0]), max_new_tokens=12, **settings) == wanted[0]


def test_text_gives_text_and_ids_give_ids(causal):
    model, eager, _ = causal
    tokens = expected(eager, PROMPTS[0], max_new_tokens=5)
    assert model.generate([words(PROMPTS[0]), PROMPTS[0]], max_new_tokens=5) == [" " + words(tokens), tokens]
    assert model.generate(words(PROMPTS[0]), max_new_tokens=5, return_ids=True) == tokens


def test_a_chat_goes_through_the_models_template(causal):
    model, eager, folder = causal
    chat = [{"role": "system", "content": "w20 w21"}, {"role": "user", "content": "w22"}]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ids == [3, 20, 21, 4, 3, 22, 4, 5]
    answer = words(expected(eager, ids, max_new_tokens=4))
    assert (model.generate(chat, max_new_tokens=4), model.generate([chat], max_new_tokens=4)) == (answer, [answer])


async def test_the_pieces_of_a_stream_add_up_and_hold_no_stop_string(causal):
    model, eager, _ = causal
    tokens = expected(eager, PROMPTS[0], max_new_tokens=9, no_repeat_ngram_size=1)
    options = {"max_new_tokens": 9, "no_repeat_ngram_size": 1}
    assert [one async for one in model.generate_async(PROMPTS[0], **options)] == [[one] for one in tokens]
    assert model.generate(PROMPTS[0], stop=tokens[3], **options) == tokens[:4]
    stops = [f"w{tokens[1]} never", f" w{tokens[4]} w{tokens[5]}"]
    pieces = [one async for one in model.generate_async(words(PROMPTS[0]), stop=stops, **options)]
    assert "".join(pieces) == model.generate(words(PROMPTS[0]), stop=stops, **options) == " " + words(tokens[:4])
    rows = zip(*[one async for one in model.generate_async(list(map(words, PROMPTS)), **options)], strict=True)
    assert list(map("".join, rows)) == model.generate(list(map(words, PROMPTS)), **options)


def test_a_seed_repeats_a_sample(pair):
    model, _ = pair
    first, again, other = (model.generate([[7], [7]], max_new_tokens=12, temperature=2.0, seed=n) for n in (1, 1, 2))
    assert first == again != other and first[0] != first[1]
    assert model.generate([7], max_new_tokens=12, temperature=2.0, seed=1) == first[0]
    assert model.generate([7], max_new_tokens=5, temperature=0, do_sample=True) == model.generate([7], max_new_tokens=5)


@pytest.mark.parametrize("given", [{"temperature": 0.5, "top_k": 4}, {"top_p": 0.7}, {"min_p": 0.2, "top_k": 0}])
def test_samples_follow_the_distribution_that_transformers_draws_from(given):
    scores = logits = torch.randn(1, 12)
    warpers = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    for name in filter(given.get, warpers):
        scores = getattr(transformers, f"{warpers[name]}LogitsWarper")(given[name])(None, scores)
    settings, random, chances = Settings.of({}, given), np.random.default_rng(0), scores.softmax(-1)[0]
    counts = Counter(next_token(logits[0].numpy(), [1, 2], 0, False, settings, random) for _ in range(3000))
    assert sorted(counts) == chances.nonzero()[:, 0].tolist()
    np.testing.assert_allclose([counts[one] / 3000 for one in range(12)], chances, atol=0.03)


def test_the_models_own_settings_apply_unless_a_call_changes_them():
    own = {"do_sample": True, "top_p": 0.9, "eos_token_id": 2, "num_beams": 4, "typical_p": 0.5}
    with pytest.raises(UsageError, match="typical_p=None"):
        Settings.of(own, {})
    with pytest.warns(TracemarkWarning, match="beam search"):
        assert Settings.of(own, {"typical_p": None}) == Settings(do_sample=True, top_p=0.9, eos_token_id=[2])
    assert not Settings.of(own, {"do_sample": False, "num_beams": 1}).do_sample


def test_logits_that_are_not_finite_choose_nothing():
    with pytest.raises(ExecutionError, match="NaN"):
        next_token(np.array([1, np.nan]), [1, 2], 0, False, Settings(), np.random.default_rng())


def test_a_session_computes_a_shared_start_once(causal, given):
    model, system = causal[0], list(range(20, 90))
    wanted = [model.generate([*system, last], max_new_tokens=3) for last in (5, 6)]
    session = model.new_session()
    given.clear()
    assert session.generate(system, max_new_tokens=0) == []
    assert [session.fork().generate([*system, last], max_new_tokens=3) for last in (5, 6)] == wanted
    assert [session.generate([*system, last], max_new_tokens=3) for last in (5, 6, 6)] == [*wanted, wanted[1]]
    assert session.generate([[*system, 5], [*system, 6]], max_new_tokens=3) == wanted
    assert given == [70] + [1] * 18
    assert model.length == 0


def test_a_session_that_was_run_by_hand_is_not_taken_for_its_last_prompt(causal):
    session = causal[0].new_session()
    wanted = session.generate([7, 8, 9], max_new_tokens=2)
    session.rewind(1)
    session.run([[40, 41]], [[1, 1, 1]])
    assert session.generate([7, 8, 9], max_new_tokens=2) == wanted


async def test_cancelling_stops_at_once_and_leaves_the_session(causal, given, monkeypatch):
    session, started, release, call = causal[0].new_session(), threading.Event(), threading.Event(), Executor._call
    session.generate([7, 8], max_new_tokens=0)

    def slow(self, run, inputs, control):
        started.set()
        release.wait(10)
        seen.append(control.terminate)
        return call(self, run, inputs, control)

    seen = []
    monkeypatch.setattr(Executor, "_call", slow)
    task = asyncio.create_task(anext(session.generate_async([7, 8, 9], max_new_tokens=50)))
    await asyncio.to_thread(started.wait)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    release.set()
    await asyncio.get_running_loop().shutdown_default_executor()
    assert (seen, session.length) == ([True], 2)


def test_it_stops_at_the_end_of_the_context(causal):
    model, prompts = causal[0], [[5] * 94, [6], [7] * 92]
    alone = [model.generate(one, max_new_tokens=8, eos_token_id=None) for one in prompts]
    assert list(map(len, alone)) == [3, 8, 5]
    assert model.generate(prompts, max_new_tokens=8, eos_token_id=None) == alone
    assert list(map(len, model.generate([[5], [6, 7, 8]], max_length=5, eos_token_id=None))) == [4, 2]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "the prompt is empty"),
        ([], "the prompt is empty"),
        (["w5", ""], "prompt 1 is empty"),
        ([5] * 97, "97 tokens, but the model's context is"),
        ([5, 120], "token id 120"),
        ([5, -1], "token id -1"),
        ([5, 1.5], "not a string, a list of chat messages or a list of token ids"),
        (b"w5", "of type bytes"),
        ("w5 \udc80", "not valid Unicode"),
    ],
)
def test_a_bad_prompt_is_refused(pair, prompt, message):
    with pytest.raises(InputError, match=message):
        pair[0].generate(prompt)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 3}, "max_tokens is not a setting"),
        ({"num_beams": 2}, "num_beams is not a setting"),
        ({"max_new_tokens": -1}, "not negative"),
        ({"max_length": 1}, "leaves no room"),
        ({"forced_bos_token_id": 120}, "not in the model's vocabulary"),
        ({"top_p": 2}, "from 0 to 1"),
        ({"stop": [""]}, "not empty"),
        ({"seed": "x"}, "seed must be"),
        ({"language": "fr"}, "multilingual Whisper"),
    ],
)
def test_a_bad_setting_is_refused(causal, options, message):
    with pytest.raises(UsageError, match=message):
        causal[0].generate([5], **options)


def test_messages_need_a_template_that_takes_them(causal, translator):
    with pytest.raises(InputError, match="no such role"):
        causal[0].generate([{"role": "king", "content": "w5"}])
    with pytest.raises(UsageError, match="no chat template"):
        translator[0].generate([{"role": "user", "content": "w5"}])


def test_the_command_prints_the_new_text(causal, tracemark):
    model, _, folder = causal
    run = "run", folder / "m.tmk", "--text", "w7 w9", "--max-new-tokens", 4
    assert tracemark(*run) == (0, model.generate("w7 w9", max_new_tokens=4) + "\n")
    chat = model.generate([{"role": "user", "content": "w7 w9"}], max_new_tokens=4)
    assert tracemark(*run, "--chat", "--json") == (0, f'{{"texts": ["{chat}"]}}\n')
    assert tracemark("run", folder / "m.tmk", "--text", "") == (1, "error: the prompt is empty\n")
