"""The cache of a sliding window keeps only what a later token can see."""

import math

import numpy as np
import pytest
import torch
from torch.export import Dim

from tests.helpers.huggingface import save_tiny
from tests.runtime.test_caches import LEAST, Cached, by_filling, needs_any_mask, padded
from tracemark import Converter, UsageError
from tracemark.debugging import compare
from tracemark.huggingface import from_pretrained
from tracemark.runtime import Model

WINDOW = 5
IDS = torch.randint(5, 100, (2, 400), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """The first layer has a window, and the second sees everything."""
    folder, layers = tmp_path_factory.mktemp("gemma"), ["sliding_attention", "full_attention"]
    settings = {"sliding_window": WINDOW, "layer_types": layers, "max_position_embeddings": 512}
    eager = save_tiny(folder, "gemma3_text", "AutoModelForCausalLM", **settings)
    from_pretrained(folder).convert().save_asset(folder / "m.tmk")
    return eager, Model.open(folder / "m.tmk", threads=1)


def assert_goes_on(eager, session, ids, mask, ends):
    with torch.no_grad():
        want = eager(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0), use_cache=False).logits
    for end in ends:
        got = session.run(ids[:, session.length : end], mask[:, :end])["logits"]
        np.testing.assert_allclose(got, want[:, end - 1], rtol=1e-3, atol=1e-4)


def room(session):
    return [session._state[f"past_{kind}_{layer}"].buffer.shape[2] for layer in (0, 1) for kind in ("key", "value")]


@pytest.mark.parametrize("mask", [padded(400, slice(0)), padded(400, slice(3), slice(60, 66))], ids=["one", "padded"])
def test_a_window_drops_old_positions_and_gives_eagers_results(gemma, mask):
    eager, model = gemma
    session = model.new_session()
    assert_goes_on(eager, session, IDS[: len(mask)], mask, [7, *range(67, 140), 150, 390, 391, 400])
    assert room(session) == [128, 128, 512, 512] and session.length == 400
    keys = session.state["past_key_0"]
    assert keys.shape[2] == 400 and not keys[:, :, :384].any() and keys[:, :, 384:].all()


def test_forks_and_reordered_rows_keep_only_the_window_too(gemma):
    (eager, model), mask = gemma, padded(400, slice(0), slice(0))
    session = model.new_session()
    assert_goes_on(eager, session, IDS, mask, [200, 201])
    fork, other = session.fork(), torch.cat([IDS[:, :201], IDS[:, 1:200]], 1)[[1, 1, 0]]
    fork.reorder([1, 1, 0])
    assert fork._state["past_key_0"].buffer.shape[2] == 9
    assert_goes_on(eager, session, IDS, mask, [202, 203])
    assert_goes_on(eager, fork, other, mask[[1, 1, 0]], [202, 270, 271])
    assert_goes_on(eager, session, IDS, mask, [204])


def test_rows_can_be_reordered_after_a_rewind_to_the_start(gemma):
    (eager, model), mask = gemma, padded(400, slice(0), slice(0))
    session = model.new_session()
    assert_goes_on(eager, session, IDS[:1], mask[:1], [3])
    session.rewind(0)
    session.reorder([0, 0])
    assert_goes_on(eager, session, IDS, mask, [2, 3])


def test_a_rewind_is_exact_or_refused(gemma):
    (eager, model), ids, mask = gemma, IDS[:1], padded(400, slice(0))
    session = model.new_session()
    assert_goes_on(eager, session, ids, mask, [200, 300])
    with pytest.raises(UsageError, match=r"sliding window .* from 195 positions; rewind to at least 196 or to 0"):
        session.rewind(195)
    session.rewind(196)
    assert_goes_on(eager, session, ids, mask, [197, 198])
    session.rewind(0)
    assert_goes_on(eager, session, ids, mask, [3, 4])


def test_generate_starts_again_where_it_cannot_rewind_and_verifies_proposals(gemma):
    eager, model = gemma
    session, settings = model.new_session(), {"max_new_tokens": 80, "eos_token_id": None}
    for prompt in IDS[0, :20].tolist() * 6, IDS[0, :30].tolist():
        want = eager.generate(torch.tensor([prompt]), do_sample=False, pad_token_id=0, **settings)[0, len(prompt) :]
        assert session.generate(prompt, prompt_lookup_num_tokens=4, **settings) == want.tolist()


def with_masks(*masks, tokens=Dim.DYNAMIC, **options):
    """A converter with an entry point for each mask, all of which share the caches."""
    converter, past = Converter(), {2: Dim("past")}
    example = tuple(torch.randn(1, 2, length, 8) for length in (3 if tokens else 1, 5, 5))
    for number, mask in enumerate(masks):
        converter.add_pytorch_module(
            Cached(mask, **options),
            example,
            dynamic_shapes=({2: tokens}, past, past),
            state_pairs={"keys": "output_1", "values": "output_2"},
            entrypoint_name=f"entry_{number}",
        )
    return converter


def band(width):
    return lambda rows, columns: (columns <= rows) & (columns > rows - width)


def filled(fill):
    return lambda rows, columns: torch.where(band(3)(rows, columns), 0.0, fill)


CASES = {
    "a band": ([band(3)], {}, 3),
    "by distance": ([lambda rows, columns: ~((rows - columns > 3) | (columns > rows))], {}, 4),
    "one token at a time": ([band(3)], {"tokens": None}, 3),
    "an infinite fill": ([filled(-math.inf)], {}, 3),
    "the wider of two entry points": ([band(3), band(9)], {}, 9),
    "a finite fill": ([filled(LEAST)], {}, 0),
    "the first keys too": ([lambda rows, columns: (columns <= rows) & ((columns > rows - 3) | (columns < 2))], {}, 0),
    "an entry point without one": ([band(3), lambda rows, columns: columns <= rows], {}, 0),
    "a fallback that reads every key": ([band(3)], {"attend": by_filling}, 0),
}


@pytest.mark.parametrize(
    "name", [pytest.param(one, marks=[needs_any_mask] * (one == "a finite fill")) for one in CASES]
)
def test_only_what_no_entry_point_can_see_is_dropped(name, tmp_path):
    masks, options, window = CASES[name]
    with_masks(*masks, **options).convert().save_asset(tmp_path / "m.tmk")
    model, caches = Model.open(tmp_path / "m.tmk", threads=1), [torch.zeros(1, 2, 0, 8)] * 2
    for step in range(80):
        x, number = torch.randn(1, 2, 1, 8), step % len(masks)
        want, *caches = Cached(masks[number], options.get("attend", Cached(None).attend))(x, *caches)
        np.testing.assert_allclose(model[f"entry_{number}"].run(x)["output_0"], want, rtol=1e-4, atol=1e-5)
    cache = model._state["keys"]
    assert (getattr(cache, "window", 0), getattr(cache, "dropped", 0)) == (window, 64 * bool(window))


def test_the_debugger_compares_the_whole_of_a_long_cache(tmp_path):
    (converter := with_masks(band(3))).convert().save_asset(tmp_path / "m.tmk")
    inputs = [torch.randn(1, 2, length, 8) for length in (2, 200, 200)]
    assert not compare(converter, tmp_path / "m.tmk", inputs).diverged
