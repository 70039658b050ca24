from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.export import Dim

import tracemark
from tests.helpers.padded_models import LONGEST, WIDTH, WORDS, Encoder, awkward_batch, converted, mean, padded_batch
from tests.helpers.parity import arrays, assert_same, convert
from tracemark.partitioning import ByCut
from tracemark.runtime import Model
from tracemark.runtime.onnxruntime.executor import Executor


@pytest.fixture
def calls(monkeypatch):
    """The shape of the mask in each run of a graph."""
    shapes, run = [], Executor.run

    def spy(self, inputs, control):
        shapes.extend([inputs["mask"].shape] if "mask" in inputs else [])
        return run(self, inputs, control)

    monkeypatch.setattr(Executor, "run", spy)
    return shapes


def opened(program, folder):
    """Load a program as if it were large enough for a call to cost little."""
    entry = program._module.entry_points["main"]
    entry.rows = replace(entry.rows, call_cost=20)
    program.save_asset(folder / "m.tmk")
    return Model.open(folder / "m.tmk", threads=1)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    module = Encoder(pool=lambda h, mask: (mean(h, mask).T, h[:, 0])).requires_grad_(False)
    return module, opened(converted(module), tmp_path_factory.mktemp("encoder"))


def assert_like_eager(module, model, *inputs):
    assert_same(list(model.run(*inputs).values()), arrays(module(*inputs)), atol=1e-4)


def test_rows_run_at_about_their_own_lengths_and_come_back_in_order(encoder, calls):
    tokens, mask = padded_batch(3, 200, 5, 90, 198, 4)
    tokens[1, 0], tokens[1, 1], tokens[mask == 0] = 0, WORDS - 1, 5
    tokens[0] = 5
    assert_like_eager(*encoder, tokens, mask)
    assert calls == [(2, 200), (1, 90), (3, 5)]


def test_left_padding_holes_and_empty_rows_run_whole(encoder, calls):
    assert_like_eager(*encoder, *awkward_batch())
    assert sum(rows for rows, length in calls if length == LONGEST) == 4


def test_a_mask_with_other_numbers_runs_whole(encoder, calls):
    tokens, mask = padded_batch(100, 3, 3)
    mask[1, :3] = 2
    assert_like_eager(*encoder, tokens, mask)
    assert calls[0] == (2, 100)


@pytest.mark.parametrize("lengths", [(50, 50, 50), (50, 48, 47), (1,)])
def test_a_batch_with_little_padding_is_one_call(encoder, calls, lengths):
    assert_like_eager(*encoder, *padded_batch(*lengths))
    assert calls == [(len(lengths), lengths[0])]


def test_a_large_batch_runs_in_even_pieces(encoder, calls):
    assert_like_eager(*encoder, *padded_batch(*[100] * 15))
    assert calls == [(5, 100)] * 3


def test_an_output_that_holds_padded_positions_keeps_eager_s_values_there(tmp_path, calls):
    module = Encoder(pool=lambda h, mask: h).requires_grad_(False)
    model, (tokens, mask) = opened(converted(module), tmp_path), awkward_batch()
    assert_like_eager(module, model, tokens, mask)
    assert len(calls) > 1 and {length for _, length in calls} == {LONGEST}


def test_inputs_that_disagree_on_the_rows_run_as_they_are(tmp_path):
    def function(x, y):
        return x + y[torch.arange(x.shape[0])]

    model = opened(convert(function, (torch.randn(3, 4), torch.randn(3, 4)), [(0,), (0,)]), tmp_path)
    assert_like_eager(function, model, torch.randn(500, 4), torch.randn(600, 4))
    assert_like_eager(function, model, torch.randn(500, 4), torch.randn(500, 4))


def test_an_empty_batch_runs(encoder):
    assert_like_eager(*encoder, *(one[:0] for one in padded_batch(5, 2)))


async def test_an_awaited_call_skips_padding_too(encoder, calls):
    module, model = encoder
    inputs = padded_batch(100, 3)
    assert_same(list((await model.run_async(*inputs)).values()), arrays(module(*inputs)), atol=1e-4)
    assert len(calls) == 2


@pytest.mark.parametrize("wrong", [-1, WORDS])
def test_an_id_out_of_range_fails_even_in_the_padding(encoder, wrong):
    tokens, mask = padded_batch(100, 3, 40)
    tokens[1, 70] = wrong
    with pytest.raises(tracemark.ExecutionError, match=r"(?s)padded_models\.py.*\[3, 100\]"):
        encoder[1].run(tokens, mask)


@pytest.mark.parametrize("junk", [torch.nan, torch.inf, 1e30])
def test_padding_that_spoils_eager_spoils_its_row_here_too(tmp_path, junk):
    module, (_, mask) = Encoder().requires_grad_(False), padded_batch(100, 3, 40)
    vectors = torch.randn(3, 100, WIDTH)
    model = opened(converted(module, (vectors[:, :7], mask[:, :7])), tmp_path)
    vectors[1, 50] = junk
    got, want = model.run(vectors, mask)["output"], module(vectors, mask).numpy()
    np.testing.assert_allclose(got[[0, 2]], want[[0, 2]], atol=1e-4)
    assert np.isnan(want[1]).all() and np.isnan(got[1]).all()


def test_sizes_that_the_model_does_not_take_are_never_made(tmp_path, calls):
    module, sizes = Encoder().eval().requires_grad_(False), {0: Dim("batch"), 1: 4 * Dim("quarter", max=100)}
    fixed = tracemark.Converter().add_pytorch_module(module, padded_batch(8, 3), dynamic_shapes=(sizes, sizes))
    assert fixed.convert()._module.entry_points["main"].rows.padding is None
    sizes = {0: Dim("batch"), 1: Dim("length", min=8, max=LONGEST)}
    converter = tracemark.Converter().add_pytorch_module(module, padded_batch(9, 3), dynamic_shapes=(sizes, sizes))
    model = opened(converter.convert(check=False), tmp_path)
    assert_like_eager(module, model, *padded_batch(100, 3))
    assert min(length for _, length in calls) >= 8


def test_a_partitioned_model_skips_padding(tmp_path, calls):
    module = Encoder().requires_grad_(False)
    opened(program := converted(module), tmp_path)
    program.partition(ByCut("layers.0")).save_bundle(tmp_path / "parts")
    assert_like_eager(module, Model.open(tmp_path / "parts"), *padded_batch(100, 3))
    assert {rows for rows, _ in calls} == {1}


def test_a_small_model_is_not_split_into_calls_that_cost_more_than_its_padding(tmp_path, calls):
    module = Encoder().requires_grad_(False)
    converted(module).save_asset(tmp_path / "m.tmk")
    assert_like_eager(module, Model.open(tmp_path / "m.tmk"), *padded_batch(30, 3, 12, 20))
    assert len(calls) == 1
