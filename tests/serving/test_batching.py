"""Which calls are joined, and that none gets another's answer. Calls that are made at once all wait together."""

import asyncio

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.helpers.servers import reply_on, serving, wait_until
from tests.serving.models import WORDS, converted, request, values
from tracemark import ExecutionError, InputError
from tracemark.runtime import Model
from tracemark.serving import batching
from tracemark.serving.batching import Batcher
from tracemark.signatures.signature import Padding, Rows

ROWS = Rows(("batch",))
PADDED = Rows(("batch",), padding=Padding(("length",), "mask"))

pytestmark = pytest.mark.filterwarnings("ignore:the converted model does not take every size")


class Masked(nn.Module):
    def forward(self, ids, mask, scale):
        # An id of 0 would divide by zero, so it cannot serve as padding.
        return {"by_column": ((60 // ids * mask).sum(1) * scale[:, None])}


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    path, ones = tmp_path_factory.mktemp("masked") / "m.tmk", torch.ones(2, 3, dtype=torch.long)
    sizes = {0: Dim("batch", max=6), 1: Dim("length")}
    converted(Masked(), ones, ones.clone(), torch.ones(2), dynamic_shapes=(sizes, sizes, None)).save_asset(path)
    return path


def text(ids, mask=None, scale=1):
    mask = np.ones_like(ids) if mask is None else np.array(mask)
    return {"ids": np.array(ids), "mask": mask, "scale": np.array([scale, 2], "f4")}


async def batches_of(path, rows, calls):
    """Gives the number of calls in each batch, having checked that each call got what it gets alone."""
    entry, sizes = Model.open(path, threads=1)["main"], []
    batcher = Batcher(entry, rows, sizes.append)
    answers = await asyncio.gather(*map(batcher.run, calls), return_exceptions=True)
    for call, answer in zip(calls, answers, strict=True):
        try:
            np.testing.assert_equal(answer, entry.run(**call))
        except (InputError, ExecutionError) as error:
            assert repr(answer) == repr(error)
    return sizes


async def test_calls_of_one_shape_are_joined_oldest_first(lookup):
    calls = [[[1, 2]], [[3]], [[4, 5], [6, 7]], [[8], [9], [10]], [[11, 12]], np.zeros((0, 2), int)]
    assert await batches_of(lookup, ROWS, [{"ids": np.array(ids)} for ids in calls]) == [3, 2, 1]


async def test_a_batch_has_limits(lookup, monkeypatch):
    calls = [{"ids": np.full((rows, 2), rows % WORDS)} for rows in (30, 34, 1, 100, 2, 2)]
    assert await batches_of(lookup, ROWS, calls) == [2, 1, 1, 2]
    monkeypatch.setattr(batching, "MOST_BYTES", 32)
    assert await batches_of(lookup, ROWS, [{"ids": np.array([[1, 2]])}] * 5) == [2, 2, 1]


async def test_callers_that_come_back_one_by_one_are_joined_again(lookup, monkeypatch):
    monkeypatch.setattr(batching, "_LULL_SECONDS", 0.1)
    sizes = []
    batcher = Batcher(Model.open(lookup, threads=1)["main"], ROWS, sizes.append)

    async def ask_twice(number):
        await batcher.run({"ids": np.array([[number]])})
        for _ in range(3 * number):
            await asyncio.sleep(0)
        await batcher.run({"ids": np.array([[number]])})

    await asyncio.gather(*map(ask_twice, range(4)))
    assert sizes == [4, 4]


async def test_one_bad_call_fails_alone(lookup):
    calls = [{"ids": np.array(ids)} for ids in ([[1]], [[WORDS]], [[2.5]], [[3]])]
    assert await batches_of(lookup, ROWS, calls) == [3, 1, 1, 1]


async def test_lengths_are_joined_only_under_a_proof(masked):
    calls = [text([[1, 2, 3]]), text([[4]]), text([[5, 6], [7, 8]], [[1, 1], [1, 0]])]
    assert await batches_of(masked, PADDED, calls) == [3]
    assert await batches_of(masked, ROWS, calls) == [1, 1, 1]


@pytest.mark.parametrize("mask", [[[0, 1]], [[0, 0]], [[2, 1]]])
async def test_a_mask_of_another_form_is_not_padded(masked, mask):
    calls = [text([[1, 2]], mask), text([[4, 5, 6]]), text([[3, 4]], mask), text([[7, 8]])]
    assert await batches_of(masked, PADDED, calls) == [2, 2]


class Weighted(nn.Module):
    def forward(self, ids, mask, scale):
        return (ids * mask).sum(1)


async def test_a_row_with_an_infinity_is_not_padded(tmp_path):
    sizes, example = {0: Dim("batch"), 1: Dim("length")}, (torch.ones(2, 3), torch.ones(2, 3), torch.ones(2))
    converted(Weighted(), *example, dynamic_shapes=(sizes, sizes, None)).save_asset(tmp_path / "m.tmk")
    calls = [text(np.array([row], "f4")) for row in ([1, np.inf], [1, 2, 3], [4])]
    assert await batches_of(tmp_path / "m.tmk", PADDED, calls) == [1, 2]


async def test_an_input_that_rows_share_must_be_equal(masked):
    assert await batches_of(masked, PADDED, [text([[1]]), text([[2]], scale=5), text([[3]])]) == [2, 1]


async def test_a_batch_stays_in_the_models_range(masked):
    assert await batches_of(masked, PADDED, [text([[one], [2]]) for one in range(1, 6)]) == [3, 2]


class Small(nn.Module):
    def forward(self, ids):
        torch._check(ids.shape[0] * ids.shape[1] <= 8)
        return ids + 1


async def test_a_batch_keeps_the_models_conditions(tmp_path):
    converted(Small()).save_asset(tmp_path / "m.tmk")
    assert await batches_of(tmp_path / "m.tmk", ROWS, [{"ids": np.full((1, 3), one)} for one in range(5)]) == [2, 2, 1]


async def test_a_batch_stops_once_all_of_its_callers_have_left(lookup, close_gate):
    sizes, gate = [], close_gate()
    batcher = Batcher(Model.open(lookup, threads=1)["main"], ROWS, sizes.append)
    first, second = (asyncio.create_task(batcher.run({"ids": np.array([[one]])})) for one in (1, 2))
    await asyncio.to_thread(gate.wait_for, 1)
    gone, last = (asyncio.create_task(batcher.run({"ids": np.array([[one]])})) for one in (3, 4))
    await asyncio.sleep(0)
    for task in (gone, first):
        task.cancel()
        await asyncio.wait([task])
    assert not gate.controls[0].terminate
    second.cancel()
    await asyncio.to_thread(gate.wait_for, 2)
    assert gate.controls[0].terminate
    gate.opened.set()
    assert ((await last)["total"].tolist(), sizes) == ([4], [2, 1])


class Centred(nn.Module):
    def forward(self, ids):
        return {"total": (ids - ids.amin(0)).sum(1)}


@pytest.mark.parametrize("is_independent", [True, False])
def test_the_server_batches_only_what_is_proved(lookup, tmp_path, close_gate, is_independent):
    if not is_independent:
        converted(Centred()).save_asset(lookup := tmp_path / "lookup.tmk")
    with serving(lookup) as server:
        gate, sent = close_gate(), []
        for word in range(6):
            sent.append(server.send("/v2/models/lookup/infer", request([[word]])))
            gate.wait_for(1)
        wait_until(lambda: server.metric("tracemark_queued_requests") == 6)
        gate.opened.set()
        assert [values(reply_on(one), "total") for one in sent] == [[word * is_independent] for word in range(6)]
        assert len(gate.controls) == (2 if is_independent else 6)
        assert server.metric("tracemark_batch_requests_sum") == 6 * is_independent
