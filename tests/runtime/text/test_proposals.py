"""`generate` proposes tokens and drops the rows that have finished, and its answers stay the same."""

import numpy as np
import pytest
import torch

from tests.helpers.huggingface import save_tiny
from tracemark import ExecutionError
from tracemark.huggingface import from_pretrained
from tracemark.runtime import Model
from tracemark.runtime.onnxruntime.executor import Executor
from tracemark.runtime.text import generation
from tracemark.runtime.text.decoder import Decoder
from tracemark.runtime.text.proposals import Proposer
from tracemark.runtime.text.sampling import Settings, is_near_tie

PROMPT = [7, 9, 30]
LONG = {"max_new_tokens": 40, "eos_token_id": None}
PLAIN = {"prompt_lookup_num_tokens": 0}


@pytest.fixture
def shapes(monkeypatch):
    """The rows and the new tokens of each call."""
    seen, call = [], Executor._call

    def watched(self, run, inputs, control):
        seen.append(next(iter(inputs.values())).shape)
        return call(self, run, inputs, control)

    monkeypatch.setattr(Executor, "_call", watched)
    return seen


@pytest.fixture
def propose(monkeypatch):
    """Makes each proposal the next four tokens of a given text, but with every seventh of those wrong."""

    def use(text):
        spoiled = [token if place % 7 else token ^ 1 for place, token in enumerate(text)]
        monkeypatch.setattr(Proposer, "propose", lambda _, row, room: spoiled[len(row) :][: min(4, room)])

    return use


def opened(folder, kind, head="AutoModelForCausalLM", precision=None, **settings):
    save_tiny(folder, kind, head, **settings)
    from_pretrained(folder).convert(precision=precision, check=False).save_asset(folder / "m.tmk", debug="none")
    return Model.open(folder / "m.tmk", threads=1)


def logits_of(calls):
    try:
        while call := next(calls):
            call.outputs = call.entry_point.run(**call.inputs)
    except StopIteration as end:
        return end.value


def test_one_call_gives_the_logits_of_several_positions_and_only_on_request(causal):
    model, eager, _ = causal
    decoder = Decoder(model.new_session(), "main")
    wanted = eager(torch.tensor([[*PROMPT, 40, 41]])).logits[0].detach()
    np.testing.assert_allclose(logits_of(decoder.verify(np.array([PROMPT]), [40, 41])), wanted[2:], atol=1e-4)
    assert [str(spec) for spec in model.outputs] == ["logits: float32[batch, 120]"] and len(model.inputs) == 2
    assert model.new_session().run([PROMPT], [[1, 1, 1]])["logits"].shape == (1, 120)


@pytest.mark.parametrize(
    "settings",
    [{}, {"repetition_penalty": 1.7}, {"no_repeat_ngram_size": 2}, {"temperature": 1.5, "seed": 3}],
    ids=lambda settings: "-".join(settings),
)
def test_proposals_save_calls_and_change_no_token(causal, shapes, propose, settings):
    wanted = causal[0].generate(PROMPT, **LONG, **PLAIN, **settings)
    assert shapes == [(1, 3)] + [(1, 1)] * 39
    propose(PROMPT + wanted)
    assert causal[0].generate(PROMPT, **LONG, **settings) == wanted
    assert len(shapes) < 40 + 20


async def test_a_stop_within_a_proposal_ends_the_stream_and_the_cache_there(causal, propose):
    model, options = causal[0], {**LONG, "no_repeat_ngram_size": 1}
    wanted = model.generate(PROMPT, **options, **PLAIN)
    propose(PROMPT + wanted)
    session = model.new_session()
    pieces = [one async for one in session.generate_async("w7 w9 w30", stop=f" w{wanted[5]} w{wanted[6]}", **options)]
    assert "".join(pieces).split() == [f"w{one}" for one in wanted[:5]]
    assert session.length == len(PROMPT) + 6
    assert session.generate(PROMPT + wanted[:9], **options)[:20] == wanted[9:29]


def test_a_near_tie_is_decided_with_a_call_for_each_token(causal, propose, monkeypatch):
    plain, proposing = causal[0].new_session(), causal[0].new_session()
    wanted = plain.generate(PROMPT, **LONG, **PLAIN)
    propose(PROMPT + wanted)
    monkeypatch.setattr(generation, "is_near_tie", lambda logits, row, made, settings: made in (12, 39))
    assert proposing.generate(PROMPT, **LONG) == wanted
    np.testing.assert_equal(proposing.state, plain.state)


@pytest.mark.parametrize(
    ("logits", "settings", "is_near"),
    [
        ([9, 5, 9.00001], {}, True),
        ([9, -np.inf, 9.01], {}, False),
        ([9, 5, 9], {"suppress_tokens": [0]}, False),
        ([9, 3, 4.5], {"repetition_penalty": 2}, True),
        ([9, np.nan, 1], {}, True),
    ],
)
def test_a_tie_is_judged_after_the_settings(logits, settings, is_near):
    assert is_near_tie(np.array(logits, np.float32), [0], 0, Settings(**settings)) == is_near


def test_a_proposal_that_the_model_refuses_is_dropped(causal, propose, monkeypatch):
    wanted, call = causal[0].generate([7], **LONG, **PLAIN), Executor._call

    def refusing(self, run, inputs, control):
        if inputs["input_ids"].size > 1:
            raise ExecutionError("too long")
        return call(self, run, inputs, control)

    propose([7, *wanted])
    monkeypatch.setattr(Executor, "_call", refusing)
    assert causal[0].generate([7], **LONG) == wanted


def test_a_longer_match_proposes_more_and_misses_raise_the_bar():
    proposer = Proposer(list(range(30)), 10)
    assert [proposer.propose(tokens, 99) for tokens in ([5], [50, 4, 5], [3, 4, 5])] == [[], [6, 7], [6, 7, 8]]
    assert proposer.propose(range(15), 99) == list(range(15, 25)) and proposer.propose(range(15), 1) == [15]
    assert proposer.propose([40, 41, 40, 41, 40], 99) == [41, 40, 41]
    proposer.learn(0), proposer.learn(0)
    assert [proposer.propose(tokens, 99) for tokens in ([3, 4, 5], [2, 3, 4, 5])] == [[], [6, 7]]
    proposer.learn(2)
    assert proposer.propose([4, 5], 99) == [6, 7]


def test_rows_that_have_finished_are_not_computed(causal, shapes):
    model, prompts, options = causal[0], [[5] * 9, [6], [7, 8] * 3], {"max_length": 12, "eos_token_id": None, **PLAIN}
    alone = [model.generate(one, **options) for one in prompts]
    shapes.clear()
    assert (session := model.new_session()).generate(prompts, **options) == alone
    assert [rows for rows, _ in shapes] == [3] * 4 + [2] * 2 + [1] * 5
    shapes.clear()
    assert session.generate(prompts, **options) == alone and shapes[0] == (3, 1)


def test_an_encoder_decoder_drops_rows_and_takes_proposals(tmp_path, shapes, propose):
    model = opened(tmp_path, "bart", "AutoModelForSeq2SeqLM", encoder_layers=1, decoder_layers=1)
    options = {**LONG, "no_repeat_ngram_size": 1}
    first, second = (model.generate(one, **options, **PLAIN) for one in ([5], PROMPT))
    propose([0, *second])
    shapes.clear()
    assert model.generate(PROMPT, **options) == second and len(shapes) < 20
    stop = next(one for one in first if one not in second)
    assert model.generate([[5], PROMPT], stop=stop, **options) == [first[: first.index(stop) + 1], second]


def test_proposals_cross_a_sliding_window(tmp_path, shapes, propose):
    model = opened(tmp_path, "mistral", num_hidden_layers=1, sliding_window=4)
    wanted = model.generate(PROMPT, **LONG, **PLAIN, no_repeat_ngram_size=1)
    propose(PROMPT + wanted)
    assert model.generate(PROMPT, **LONG, no_repeat_ngram_size=1) == wanted and len(shapes) < 40 + 20


def test_a_model_that_rounds_its_activations_proposes_only_on_request(tmp_path, shapes, propose):
    model = opened(tmp_path, "llama", precision="int8", num_hidden_layers=1)
    propose([5] * 50)
    model.generate(PROMPT, **LONG)
    assert shapes[1:] == [(1, 1)] * 39
    model.generate(PROMPT, **LONG, prompt_lookup_num_tokens=4)
    assert (1, 5) in shapes
