"""The precision `int8-cache`, from the plan to the runtime and the debugger."""

import json
import math

import numpy as np
import pytest
import torch
from torch import nn

from tests.helpers.decoders import causal_model, with_cache_as_state
from tests.runtime.test_caches import by_filling, padded
from tests.runtime.test_windows import band, with_masks
from tracemark import ConversionError, ExecutionError, UsageError
from tracemark.debugging import compare, profile
from tracemark.ir import interpreter
from tracemark.partitioning import ByCut
from tracemark.precision import Budget, Plan, Policy, Rule
from tracemark.runtime import Model
from tracemark.runtime.onnxruntime.releases import is_before

pytestmark = pytest.mark.skipif(is_before("1.32"), reason="this ONNX Runtime may have no int8 cache")

IDS = torch.randint(5, 100, (2, 140), generator=torch.Generator().manual_seed(0))
SAMPLES = [(IDS, torch.ones_like(IDS))]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    step, path = causal_model("llama"), tmp_path_factory.mktemp("llama") / "m.tmk"
    converter = with_cache_as_state(step)
    (program := converter.convert(precision=Policy("int8-cache", samples=SAMPLES))).save_asset(path)
    return step, converter, program, path


def test_the_plan_reports_it_and_the_check_measures_it(llama):
    program = llama[2]
    assert "2 ops in int8-cache" in str(program.precision_plan)
    assert program.check_result.passed and 1e-4 < program.check_result.error < 0.03


@pytest.mark.parametrize(
    "mask", [padded(140, slice(0)), padded(140, slice(0), slice(3))], ids=["one row", "padded rows"]
)
def test_every_form_of_the_kernel_computes_what_the_plan_says(llama, mask):
    step, _, program, path = llama
    model, ids, graph = Model.open(path), IDS[: len(mask)], program._module.entry_points["main"].graph
    planned, *past = interpreter.run(graph, [ids, mask, *step.past(len(mask), 0)])
    with torch.no_grad():
        exact = step(ids, mask, step.past(len(mask), 0))[0]
    logits = [model.run(ids[:, model.length : end], mask[:, :end])["output_0"] for end in (5, 6, 9, 126, 127, 128, 140)]
    got, real = torch.from_numpy(np.concatenate(logits, 1)), mask.bool()
    assert (got - planned)[real].norm() < 0.2 * (exact - planned)[real].norm() < 0.01 * exact[real].norm()
    state = model.state
    assert state["past_0"].dtype == np.int8
    assert (np.abs(state["past_0"] - past[0].numpy() / state["past_0:scales"]) < 0.501).all()


def test_a_saved_plan_gives_the_same_bytes_and_a_broken_one_is_refused(llama, tmp_path):
    _, converter, program, path = llama
    program.precision_plan.save(file := tmp_path / "plan.json")
    converter.convert(precision=Plan.load(file), check=False).save_asset(tmp_path / "again.tmk")
    assert (tmp_path / "again.tmk").read_bytes() == path.read_bytes()
    plan = json.loads(file.read_text())
    assert plan["format_version"] == 2
    op = next(one for one in plan["ops"].values() if one["precision"] == "int8-cache")
    op["cache_ranges"] = op["cache_ranges"][:8]
    file.write_text(json.dumps(plan))
    with pytest.raises(UsageError, match=r"attention#0, at .* cannot take int8-cache"):
        converter.convert(precision=Plan.load(file))


def test_the_debugger_compares_the_floats_that_the_codes_stand_for(llama, tmp_path):
    step, converter, _, path = llama
    with torch.no_grad():
        inputs = IDS[:, 4:7], torch.ones(2, 7).long(), step(IDS[:, :4], torch.ones(2, 4).long(), step.past(2, 0))[1:]
    converter.convert(check=False).save_asset(exact := tmp_path / "exact.tmk")
    for reference, artifact, simulate in (converter, path, False), (converter, path, True), (exact, path, False):
        assert not compare(reference, artifact, inputs, simulate=simulate).diverged
    far = (*inputs[:2], [one * 30 for one in inputs[2]])
    assert "attention" in compare(converter, path, far).first.origin.torch_op
    assert "sdpa_attention.py" in str(profile(path, (IDS[:, :3], IDS[:, :3] * 0 + 1), runs=1))


def test_a_rule_adds_it_to_other_precisions_and_a_budget_counts_it(llama):
    converter = llama[1]
    rules = [Rule("int8-cache", module="model"), Rule("fp32", module="*.layers.0.self_attn", kind="attention")]
    plan = str(converter.convert(precision=Policy("int8", rules, samples=SAMPLES)).precision_plan)
    assert "1 op in int8-cache" in plan and " in int8," in plan.replace("\n", ",") + ","
    with pytest.raises(ConversionError, match="budget cannot be met"):
        converter.convert(precision=Policy("int8-cache", samples=SAMPLES, budget=Budget(max_error=1e-5)))


def test_what_cannot_hold_one_says_so(llama, tmp_path):
    _, converter, program, _ = llama
    with pytest.raises(ConversionError, match="takes its ranges from samples"):
        converter.convert(precision="int8-cache")
    with pytest.raises(UsageError, match="matches no attention"):
        converter.convert(precision=Policy("fp32", [Rule("int8-cache", kind="linear")]))
    for save in program.save_onnx, program.partition(ByCut("model.lm_head")).save_asset:
        with pytest.raises(ConversionError, match=r"(?s)int8-cache cannot be honoured.*sdpa_attention.py"):
            save(tmp_path / "refused")


def sample(length=50):
    return (torch.randn(1, 2, length, 8),)


def test_an_attention_that_cannot_take_it_keeps_its_floats_with_the_reason():
    with pytest.warns(match="no op takes int8-cache"):
        program = with_masks(band(3), attend=by_filling).convert(precision=Policy("int8-cache", samples=[sample()]))
    assert "not float32 caches of its own" in str(program.precision_plan)


def test_entry_points_share_a_window_of_codes_and_a_nan_fails_the_call(tmp_path):
    given = sample(100)
    policy = Policy("int8-cache", samples={"entry_0": [given], "entry_1": [sample(3)]})
    with_masks(band(3), band(3)).convert(precision=policy).save_asset(tmp_path / "m.tmk")
    model, x = Model.open(tmp_path / "m.tmk"), given[0]
    want = nn.functional.scaled_dot_product_attention(
        x, x * 2, x + 1, band(3)(torch.arange(100)[:, None], torch.arange(100))
    )
    for number, (start, end) in enumerate([(0, 70), (70, 71), (71, 90), (90, 93)]):
        got = model[f"entry_{number % 2}"].run(x[:, :, start:end])["output_0"]
        np.testing.assert_allclose(got, want[:, :, start:end], atol=0.1)
    assert model._state["keys"].dropped == 64
    with pytest.raises(ExecutionError, match=r"test_caches.py:\d+.* an int8 cache was given a NaN"):
        model["entry_0"].run(x[:, :, :1] * math.nan)


def test_a_rotated_pair_has_one_range_since_later_positions_turn_it_further(llama):
    scales = Model.open(llama[3]).state
    np.testing.assert_array_equal(*np.split(scales["past_0:scales"], 2, -1))
    assert not np.array_equal(*np.split(scales["past_1:scales"], 2, -1))
