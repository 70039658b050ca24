import json
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch._higher_order_ops.scan import scan

from tests.helpers.arena import arena_use
from tests.helpers.decoders import causal_model, with_cache_as_state
from tests.helpers.padded_models import Encoder, converted, padded_batch
from tests.helpers.parity import convert
from tests.helpers.tracing import line_with, production_profile, saved_to_split
from tests.promises.store import STORED
from tracemark import ArtifactError
from tracemark.debugging import profile
from tracemark.debugging.profiling.timings import read_profile
from tracemark.partitioning import ByCut

ROWS = 50
TENSOR = ROWS * 16 * 4
"""The bytes of the float32[ROWS, 16] that the models are given."""


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 160, bias=False), nn.Linear(160, 16, bias=False)

    def forward(self, x):
        kept = x.cos()  # kept
        wide = self.up(kept)  # wide
        wider = wide.sin()  # wider
        return kept + self.down(wider)


def view(x):
    return x.cos().reshape(-1, 4).sum(0)


def view_as_output(x):
    return x.cos().flatten()


def in_place(x):
    waves = x.cos()
    squashed = waves.relu()  # in place
    return squashed.sum(0)


def still_needed(x):
    y = x.cos()
    return torch.dot(y.tanh().flatten(), y.flatten())


def unread_result(x):
    return x.sort(1).indices.float().cos().sum(0)


def branch(x):
    y = x.cos()
    return torch.cond(x.sum() > 0, lambda x: x.repeat(3, 1).sin().sum(0), lambda x: (x * y).sum(0), (x,))


def loop(x):
    start = torch.tensor(0), x.cos()
    return torch.while_loop(lambda count, x: count < 3, lambda count, x: (count + 1, x.sin().exp()), start)[1].sum(0)


def rows(x):
    return scan(lambda total, row: (total + row, (total * row).repeat(8).sin()), torch.zeros(16), x)[1].sum(0)


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Conv2d(16, 16, 1, bias=bias) for bias in (True, False, True))

    def forward(self, x):
        x = self.first(x.reshape(-1, 16, 1, 1))
        return self.third(x + self.second(x.relu())).sum(0)


def saved(model, folder, name="m.tmk"):
    program = convert(model() if isinstance(model, type) else model, (torch.ones(3, 16),), [(0,)])
    (program.save_asset if name.endswith(".tmk") else program.save_onnx)(folder / name)
    return folder / name


def measured(path, *inputs):
    return profile(path, inputs or [np.ones((ROWS, 16), "f")], runs=1, warmup=0, threads=1)


def assert_adds_up(memory):
    root = next(module for module in memory.modules if not module.path)
    sums = [sum(one.nbytes for one in table) for table in (memory.tensors, memory.lines)]
    assert [*sums, root.activation_bytes, max(one.nbytes for one in memory.timeline)] == [memory.peak.nbytes] * 4
    assert (root.weight_bytes, root.state_bytes) == (memory.weight_bytes, memory.state_bytes)


def assert_as_the_arena_counts(memory, path, inputs):
    if (arena := arena_use(path, inputs)) is None:
        pytest.skip("this ONNX Runtime's profiler does not record its arena")
    counted = dict(arena.after_kernels)
    plain = [one for one in memory.timeline if not one.kernel.startswith(("If", "Loop", "Reorder"))]
    assert [one.nbytes for one in plain] == [counted[one.kernel] for one in plain]
    assert memory.peak.nbytes == pytest.approx(arena.peak, abs=64)  # A loop has scalars of its own.


def test_the_lines_that_make_up_the_peak(tmp_path):
    memory = measured(saved(Skip, tmp_path)).memory
    assert {one.line: one.nbytes / TENSOR for one in memory.lines} == {
        line_with("kept"): 1,
        line_with("wide"): 10,
        line_with("wider"): 10,
    }
    assert {(one.shape, one.dtype, one.module) for one in memory.tensors} == {
        ((ROWS, 16), "float32", ""),
        ((ROWS, 160), "float32", ""),
        ((ROWS, 160), "float32", "up"),
    }
    assert {one.path: one.weight_bytes for one in memory.modules} == {"": 20480, "up": 10240, "down": 10240}
    assert (memory.peak.kernel[:3], memory.input_bytes, memory.state_bytes) == ("Sin", TENSOR, 0)
    assert_adds_up(memory)


PEAKS = {view: 1, view_as_output: 2, in_place: 1, still_needed: 2, branch: 7, loop: 4, Skip: 21}
"""In tensors of the input's size, by hand."""


@pytest.mark.parametrize("model", [*PEAKS, unread_result, rows, Convolutions], ids=lambda model: model.__name__)
def test_the_peak_is_what_onnxruntime_allocates(model, tmp_path):
    path, x = saved(model, tmp_path), np.ones((ROWS, 16), "f")
    memory = measured(path, x).memory
    assert_adds_up(memory)
    if model in PEAKS:
        assert memory.peak.nbytes == pytest.approx(PEAKS[model] * TENSOR, abs=128)
    if model is not rows:
        assert_as_the_arena_counts(memory, path, [x])


def test_a_loop_holds_its_rows_while_it_joins_them(tmp_path):
    memory = measured(saved(rows, tmp_path)).memory
    assert memory.peak.nbytes == pytest.approx(2 * 8 * TENSOR, abs=256)


def test_only_the_branch_that_ran_counts(tmp_path):
    memory = measured(saved(branch, tmp_path), -np.ones((ROWS, 16), "f")).memory
    assert memory.peak.nbytes == pytest.approx(2 * TENSOR, abs=128)


def test_memory_that_was_written_over_belongs_to_its_last_writer(tmp_path):
    assert measured(saved(in_place, tmp_path)).memory.tensors[0].line == line_with("in place")


def test_what_one_part_hands_to_another_stays_live(tmp_path):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Skip()

        def forward(self, x):
            early = x.exp()  # early
            return early + self.inner(self.inner(early).repeat(1, 2)[:, 8:24])

    convert(Twice(), (torch.ones(3, 16),), [(0,)]).partition(ByCut("inner")).save_asset(tmp_path / "m.tmk")
    memory = measured(tmp_path / "m.tmk").memory
    first, second = (one.nbytes / TENSOR for one in memory.timeline if one.kernel.startswith("Sin"))
    assert (first, second, memory.peak.part) == (22, 23, "inner")
    assert [one.weight_bytes for one in memory.modules if one.path == "inner"] == [20480]
    assert [one.nbytes for one in memory.lines if one.line == line_with("early")] == [TENSOR]
    assert_adds_up(memory)


def test_a_cache_that_grows_in_place_is_state_and_no_activation(tmp_path):
    step = causal_model("llama")
    with_cache_as_state(step).convert().save_asset(tmp_path / "m.tmk")

    def inputs(cached, batch=1, new=1):
        past = (one.numpy() for one in step.past(batch, cached))
        return [np.ones((batch, new), "i8"), np.ones((batch, cached + new), "i8"), *past]

    short, long = (measured(tmp_path / "m.tmk", *inputs(cached)) for cached in (300, 500))
    buffers = sum(one.numpy().nbytes for one in step.past(1, 512))
    layers = [one.state_bytes for one in long.memory.modules if one.path.endswith("self_attn")]
    assert (long.memory.state_bytes, layers) == (buffers, [buffers // len(layers)] * len(layers))
    assert long.memory.peak.nbytes < buffers / len(layers) / 2
    first, second = (next(one for one in found.kernels if "GroupQuery" in one.kind) for found in (short, long))
    assert first.flops / second.flops == pytest.approx(301 / 501)
    assert_as_the_arena_counts(long.memory, tmp_path / "m.tmk", inputs(500))
    row_by_row = inputs(100, batch=2, new=5)
    assert_as_the_arena_counts(measured(tmp_path / "m.tmk", *row_by_row).memory, tmp_path / "m.tmk", row_by_row)


def test_a_state_that_is_replaced_is_live_twice(tmp_path):
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(100, 16))

        def forward(self, x):
            return self.total.add_(x.sum(0)).sum()

    memory = measured(saved(nn.Sequential(Total()), tmp_path)).memory
    assert [(one.path, one.state_bytes) for one in memory.modules] == [("", 6400), ("0", 6400)]
    assert memory.tensors[0].nbytes == 6400


def test_a_batch_that_runs_in_groups_has_their_work_together_and_the_largest_peak(tmp_path):
    path = saved_to_split(converted(Encoder()), tmp_path / "m.tmk")
    # The short row keeps one position of padding, since the runtime runs the least value of each input.
    masks = (padded_batch(*lengths)[1] for lengths in ((200, 5), (200,), (6,)))
    split, long, short = (measured(path, torch.ones_like(mask), mask) for mask in masks)
    assert "into 2 groups" in str(split) and not long.notes
    assert split.memory.peak == long.memory.peak
    assert len({sum(one.flops for result in side for one in result.kernels) for side in ([split], [long, short])}) == 1


def test_a_recorded_profile_has_the_memory_of_its_largest_run(tmp_path):
    path, runs = saved(Skip, tmp_path, "m.onnx"), []
    for index, count in enumerate((ROWS, 3 * ROWS, 2 * ROWS)):
        events = json.loads(production_profile(path, {"x": np.ones((count, 16), "f")}, runs=1).read_text())
        runs += [one | {"ts": one["ts"] + index * 10**9} for one in events]
    (tmp_path / "all.json").write_text(json.dumps(runs))
    result = profile(path, recorded=tmp_path / "all.json", warmup=0)
    assert result.memory.peak.nbytes == 3 * 21 * TENSOR
    assert max(one.flops for one in result.kernels) == 2 * (2 * ROWS) * 16 * 160


@pytest.mark.parametrize(
    "damage",
    [
        lambda events: [one for one in events if one["args"].get("op_name") != "Sin"] + [events[-1]],
        lambda events: [one | {"args": one["args"] | {"output_type_shape": []}} for one in events],
    ],
    ids=["a kernel is absent", "no shapes"],
)
def test_memory_is_left_out_when_the_recording_does_not_tell(damage, tmp_path):
    path = saved(Skip, tmp_path, "m.onnx")
    events = json.loads(production_profile(path, {"x": np.ones((ROWS, 16), "f")}, runs=1).read_text())
    renamed = [one | {"name": one["name"].replace("Cos", "Cos_token_9_Cos")} for one in damage(events)]
    (tmp_path / "damaged.json").write_text(json.dumps(renamed))
    result = profile(path, recorded=tmp_path / "damaged.json", warmup=0)
    assert (result.memory, "no figures for memory" in str(result), bool(result.lines)) == (None, True, True)


def test_the_new_figures_are_stored_so_that_version_1_stays_whole(tmp_path):
    result = measured(saved(Skip, tmp_path))
    stored, old = result.to_json(), json.loads((STORED / "v1/profile.json").read_text())
    (tmp_path / "profile.json").write_text(json.dumps(stored))
    assert read_profile(tmp_path / "profile.json") == result

    def known(members):
        return {key for key in members if not key.startswith("x-")}

    assert (known(stored), stored["format_version"]) == (known(old), 1)
    assert all(known(stored[table][0]) == known(old[table][0]) for table in ("kernels", "lines", "modules"))
    opened = read_profile(STORED / "v1/profile.json")
    assert (opened.memory, opened.lines[0].flops, "FLOP" in str(opened)) == (None, None, False)
    assert [one.seconds for one in opened.lines] == [one["seconds"] for one in old["lines"]]


@pytest.mark.parametrize("count", [-1, 10**400], ids=["negative", "huge"])
@pytest.mark.parametrize("key", ["x-flops", "nbytes", "state_bytes"])
def test_a_saved_profile_with_an_impossible_count_is_refused(key, count, tmp_path):
    text = json.dumps(measured(saved(Skip, tmp_path)).to_json())
    (tmp_path / "profile.json").write_text(re.sub(rf'"{key}": \d+', f'"{key}": {count}', text, count=1))
    with pytest.raises(ArtifactError, match="a count is negative or too large"):
        read_profile(tmp_path / "profile.json")


def test_the_command_prints_memory_and_work(tracemark, tmp_path):
    np.savez(tmp_path / "x.npz", x=np.ones((ROWS, 16), "f"))
    code, printed = tracemark("profile", saved(Skip, tmp_path), "--inputs", tmp_path / "x.npz")
    assert code == 0 and "67.2 kB of live activations at the peak, in Sin" in printed and "GFLOP/s" in printed
    assert any(line.split()[:3] == ["32.0", "kB", "47.6%"] and "# wider" in line for line in printed.splitlines())
