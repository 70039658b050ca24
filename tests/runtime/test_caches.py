import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.helpers.decoders import causal_model, with_cache_as_state
from tracemark import Converter, ExecutionError, InputError
from tracemark.backends.build import parse_graph
from tracemark.debugging import compare, profile, read_debug_infos, strip
from tracemark.formats.artifact import IN_PLACE_CACHES
from tracemark.formats.onnx.weights import external_weights
from tracemark.formats.opening import open_artifact
from tracemark.partitioning import ByCut
from tracemark.runtime import Model
from tracemark.runtime.onnxruntime.releases import is_before
from tracemark.runtime.onnxruntime.weight_mapping import FIRST_TO_MAP


def kernels(path):
    return Counter(op.kind for record in read_debug_infos(path) for op in record.operations)


def caches_in_place(path):
    """The number of layers, each of which has two."""
    graph = parse_graph(open_artifact(path).parts["main"].graph())
    return sum(len(one.value.split()) for one in graph.metadata_props if one.key == IN_PLACE_CACHES) // 2


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    step, path = causal_model("llama", vocab_size=400), tmp_path_factory.mktemp("llama") / "m.tmk"
    converter = with_cache_as_state(step)
    (program := converter.convert()).save_asset(path)
    return step, converter, program, path


def assert_follows_eager(model, step, mask, chunks):
    past, seen = step.past(len(mask), 0), 0
    for length in chunks:
        ids, seen = torch.randint(5, 100, (len(mask), length)), seen + length
        with torch.no_grad():
            want, *past = step(ids, mask[:, :seen], past)
        np.testing.assert_allclose(model.run(ids, mask[:, :seen])["output_0"], want, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(np.stack(list(model.state.values())), torch.stack(past), rtol=1e-3, atol=1e-4)


def padded(length, *hidden):
    mask = torch.ones(len(hidden), length, dtype=torch.long)
    for row, span in enumerate(hidden):
        mask[row, span] = 0
    return mask


@pytest.mark.parametrize(
    ("mask", "chunks"),
    [
        (padded(134, slice(0)), [1, 1, 124, 1, 1, 2, 4]),
        (padded(12, slice(0), slice(4), slice(3, 6), slice(None)), [6, 1, 4, 1]),
        # More padding than the kernel's block of keys.
        (padded(2506, slice(2400), slice(0)), [2500, 1, 5]),
        # The first prompt needs no bias. In the second, only the last two queries do.
        (padded(1041, slice(1038, 1039)), [520, 520, 1]),
        (padded(1040, slice(0)), [520, 520]),
    ],
    ids=["growing", "padded", "long padding", "a late hole", "long prompts"],
)
def test_a_cache_in_place_gives_eagers_results(llama, mask, chunks):
    step, _, _, path = llama
    assert caches_in_place(path) == 2
    assert_follows_eager(Model.open(path), step, mask, chunks)


def test_a_step_neither_copies_the_cache_nor_shares_it(llama):
    model, ones = Model.open(llama[3]), np.ones((1, 9), np.int64)
    other = model.new_session()
    model.run(ones[:, :3], ones[:, :3])
    buffer, before = model._state["past_0"].buffer, model.state["past_0"]
    other.run(ones * 7, ones)
    model.run(ones[:, :1], ones[:, :4])
    assert model._state["past_0"].buffer is buffer
    np.testing.assert_array_equal(model.state["past_0"][:, :, :3], before)
    assert (before.shape[2], other.state["past_0"].shape[2]) == (3, 9)


def test_on_a_gpu_a_cache_grows_and_stays_there(llama, simulated, traffic):
    step, _, _, path = llama
    model, ones = Model.open(path, providers=[simulated.provider()]), np.ones((2, 200), np.int64)
    assert_follows_eager(model, step, padded(70, slice(0), slice(3)), [5, 1, 58, 1, 5])
    before, buffer = model.state, model._state["past_0"].buffer
    with pytest.raises(ExecutionError, match="Gather failed"):
        model.run([[10**6]] * 2, ones[:, :71])
    np.testing.assert_equal(model.state, before)
    for seen, new in ((71, 1), (127, 56), (128, 1)):
        traffic.take()
        logits = model.run(ids := ones[:, :new], mask := ones[:, :seen])["output_0"]
        # Besides the inputs, one number for each cache goes up, which is its spare room.
        assert traffic.take() == (sorted([ids.nbytes, mask.nbytes, 8 * len(before)]), [logits.nbytes])
        assert (model._state["past_0"].buffer is buffer) == (seen < 128)
    np.testing.assert_equal({name: cache[:, :, :70] for name, cache in model.state.items()}, before)
    model.reset()
    assert_follows_eager(model, step, padded(3, slice(0)), [2, 1])


def test_threads_with_their_own_sessions_and_lengths_do_not_disturb_each_other(llama):
    model = Model.open(llama[3], threads=2)

    def generate(seed):
        session, ids = model.new_session(), np.random.default_rng(seed).integers(5, 100, (1 + seed % 2, 66))
        ends = [0, 1 + seed % 63, 64, 65, 66]
        return [session.run(ids[:, start:end], np.ones_like(ids[:, :end])) for start, end in pairwise(ends)]

    with ThreadPoolExecutor(64) as pool:
        together = list(pool.map(generate, range(64)))
    alone = list(map(generate, range(64)))
    model.close()
    np.testing.assert_equal(together, alone)


@pytest.mark.skipif(is_before(FIRST_TO_MAP), reason="this ONNX Runtime copies every weight")
def test_weights_that_stay_mapped_are_not_taken_for_the_spare_room(llama):
    step, _, _, path = llama
    assert external_weights(open_artifact(path).parts["main"].graph())
    assert_follows_eager(Model.open(path, low_memory=True), step, padded(6, slice(2)), [4, 1, 1])


def test_a_failed_call_leaves_the_cache_as_it_was(llama):
    model, ones = Model.open(llama[3]), np.ones((1, 4), np.int64)
    model.run(ones[:, :3], ones[:, :3])
    before = model.state
    with pytest.raises(ExecutionError, match=r"Gather failed at (?s:.*)past_0 to past_3 \[1, 2, 3, 8\]"):
        model.run([[10**6]], ones)
    np.testing.assert_equal(model.state, before)


def test_no_tokens_are_refused_with_the_line(llama):
    with pytest.raises(InputError, match=r"has size 0 on axis 0 .* \S+\.py:\d+:\d+"):
        Model.open(llama[3]).run(np.ones((0, 1), np.int64), np.ones((0, 1), np.int64))


def test_stripped_and_partitioned_assets_append_in_place_too(llama, tmp_path):
    step, _, program, path = llama
    strip(path, tmp_path / "stripped.tmk", symbols=tmp_path / "m.tmks")
    program.partition(ByCut("model.lm_head")).save_asset(tmp_path / "parts.tmk", debug="none")
    for name in ("stripped.tmk", "parts.tmk"):
        model = Model.open(tmp_path / name)
        assert_follows_eager(model, step, padded(6, slice(0), slice(2)), [4, 1, 1])
        assert model._state["past_0"].buffer.shape[2] > 6


def test_the_debugger_runs_the_same_graph_on_plain_tensors(llama):
    step, converter, _, path = llama
    ids, mask = torch.randint(5, 100, (2, 3)), padded(7, slice(0), slice(2))
    assert not compare(converter, path, (ids, mask, step.past(2, 4))).diverged
    assert "GroupQueryAttention" in str(profile(path, (ids, mask[:, :3]), runs=1).to_json())


class Cached(nn.Module):
    def __init__(self, make_mask, attend=F.scaled_dot_product_attention):
        super().__init__()
        self.make_mask, self.attend = make_mask, attend

    def forward(self, x, keys, values):
        rows, columns = torch.arange(x.shape[2])[:, None] + keys.shape[2], torch.arange(keys.shape[2] + x.shape[2])
        keys, values = torch.cat([keys, x * 2], 2), torch.cat([values, x + 1], 2)
        return self.attend(x, keys, values, self.make_mask(rows, columns)), keys, values


def visible(rows, columns):
    return torch.ones(rows.shape[0], columns.shape[0], dtype=torch.bool)


def first_row_for_all_columns(rows, columns):
    past = columns.shape[0] - rows.shape[0]
    return (torch.arange(past, past + 1) <= rows) & (columns != 2)


LEAST = torch.finfo(torch.float32).min
CAUSAL = {
    "at most": lambda rows, columns: columns <= rows,
    "not above": lambda rows, columns: ~(columns > rows),
    "strictly before": lambda rows, columns: columns < rows,
    "window": lambda rows, columns: (rows - columns < 3) & (rows - columns >= 0),
    "tril": lambda rows, columns: visible(rows, columns).tril(columns.shape[0] - rows.shape[0]),
    "infinite fill": lambda rows, columns: (columns * 0.1).masked_fill(columns > rows, -math.inf),
    "least fill": lambda rows, columns: torch.where(columns <= rows, 0.0, LEAST),
}
ONLY_CAUSAL = ("at most", "not above", "least fill")
NOT_CAUSAL = {
    "none": lambda rows, columns: None,
    "one ahead": lambda rows, columns: columns <= rows + 1,
    "backwards": lambda rows, columns: columns >= rows,
    "either": lambda rows, columns: (columns <= rows) | (columns % 2 == 0),
    "a row of nothing but the fill": lambda rows, columns: torch.where(columns < rows, 0.0, LEAST),
    "a broadcast position": first_row_for_all_columns,
    "small fill": lambda rows, columns: torch.where(columns <= rows, 0.0, -2.0),
}


needs_any_mask = pytest.mark.skipif(is_before("1.30"), reason="this ONNX Runtime's kernel is always causal")


@pytest.mark.parametrize(
    ("name", "batch"),
    [*((name, 2) for name in CAUSAL | NOT_CAUSAL), pytest.param("one ahead", 1, marks=needs_any_mask)],
)
def test_only_what_the_kernel_computes_exactly_goes_in_place(name, batch, tmp_path):
    assert_cached_matches(Cached((CAUSAL | NOT_CAUSAL)[name]), batch, name in CAUSAL or batch == 1, tmp_path)
    graph = parse_graph(open_artifact(tmp_path / "m.tmk").parts["main"].graph()).graph
    assert name in ("none", "tril") or any(node.op_type == "Range" for node in graph.node) != (name in ONLY_CAUSAL)


def by_hand(q, keys, values, mask):
    return (q @ keys.mT + mask).softmax(-1) @ values


@pytest.mark.parametrize("attend", [F.scaled_dot_product_attention, by_hand])
@pytest.mark.parametrize("fill", [LEAST, -math.inf])
def test_a_query_that_sees_only_padding_gets_eagers_result(attend, fill, tmp_path):
    def left_padded(rows, columns):
        return torch.where(columns <= rows, 0.0, -math.inf) + torch.where(columns < 5, fill, 0.0)

    assert_cached_matches(Cached(left_padded, attend), 2, True, tmp_path)


def by_filling(q, keys, values, mask):
    return (q @ keys.mT).masked_fill(~mask, -math.inf).softmax(-1) @ values


class SpoiltKey(Cached):
    """The key at `position` is NaN, and so are some of the queries."""

    def forward(self, x, keys, values):
        rows, columns = torch.arange(x.shape[2])[:, None] + keys.shape[2], torch.arange(keys.shape[2] + x.shape[2])
        new_keys = torch.where(rows == self.position, math.nan, x * 2)
        keys, values = torch.cat([keys, new_keys], 2), torch.cat([values, x + 1], 2)
        queries = torch.where(x[..., :1] > 0.5, math.nan, x)
        return self.attend(queries, keys, values, self.make_mask(rows, columns)), keys, values


@pytest.mark.parametrize(
    ("attend", "position", "has_hole"),
    [
        *((by_filling, position, True) for position in (1, 6)),
        *((by_hand, 6, True), (by_hand, 2, False)),
        *(pytest.param(attend, 6, False, marks=pytest.mark.sweep) for attend in (by_filling, by_hand)),
    ],
)
def test_a_nan_shows_exactly_where_it_does_in_eager(attend, position, has_hole, tmp_path):
    def make_mask(rows, columns):
        shown = (columns <= rows) & (columns != 1) if has_hole else columns <= rows
        return shown if attend is by_filling else torch.where(shown, 0.0, -math.inf)

    module = SpoiltKey(make_mask, attend)
    module.position = position
    assert_cached_matches(module, 2, True, tmp_path)


def assert_cached_matches(module, batch, in_place, tmp_path):
    past = {2: Dim("past")}
    example = tuple(torch.randn(batch, 2, length, 8) for length in (3, 5, 5))
    pairs = {"keys": "output_1", "values": "output_2"}
    converter = Converter().add_pytorch_module(
        module, example, dynamic_shapes=({2: Dim.DYNAMIC}, past, past), state_pairs=pairs
    )
    converter.convert().save_asset(tmp_path / "m.tmk")
    assert caches_in_place(tmp_path / "m.tmk") == in_place
    model, caches = Model.open(tmp_path / "m.tmk"), [torch.zeros(batch, 2, 0, 8)] * 2
    for length in (4, 1, 3):
        x = torch.randn(batch, 2, length, 8)
        want, *caches = module(x, *caches)
        np.testing.assert_allclose(model.run(x)["output_0"], want, rtol=1e-4, atol=1e-5)


def test_keys_and_values_of_different_lengths_are_refused(llama):
    model, ones = Model.open(llama[3]), np.ones((1, 4), np.int64)
    model.run(ones[:, :3], ones[:, :3])
    model._state["past_1"] = model.state["past_1"][:, :, :2]
    with pytest.raises(InputError, match="state 'past_1' has size 2 on axis 2"):
        model.run(ones[:, :1], ones)
