import copy
import runpy
from dataclasses import replace
from functools import cache
from pathlib import Path

import onnx
import pytest
import torch
import tritonclient
from google.protobuf import text_format
from torch import nn
from torch.export import Dim

from tests.backends.writers.triton import cases
from tests.helpers.bundles import contents
from tests.helpers.parity import arrays, assert_fully_traced, assert_same, onnx_session
from tracemark import ArtifactError, ConversionError, TracemarkWarning, UsageError
from tracemark.backends.writers import onnx as onnx_writer
from tracemark.backends.writers.triton import empty_states
from tracemark.backends.writers.triton.batching import _limit
from tracemark.bundles import verify
from tracemark.debugging import explain, inspect, strip
from tracemark.formats.artifact import State
from tracemark.runtime import Model
from tracemark.signatures.signature import Condition, Rows, Signature, SizeRange, TensorSpec

pytestmark = pytest.mark.filterwarnings("error::tracemark.TracemarkWarning")


@cache
def schema():
    """The package around this file needs gRPC, and the file itself does not."""
    return runpy.run_path(str(Path(tritonclient.__file__).with_name("grpc") / "model_config_pb2.py"))


def configs_of(folder):
    found = sorted(folder.glob("*/config.pbtxt"))
    return {path.parent.name: text_format.Parse(path.read_text(), schema()["ModelConfig"]()) for path in found}


def shapes(tensors):
    return {one.name: list(one.dims) for one in tensors}


@pytest.fixture
def saved(tmp_path):
    def save(case, **options):
        program = cases.converted(case)[0]
        program.save_triton(tmp_path / "m", **options)
        assert program.check_result.passed and "simulated" not in str(program.check_result)
        for graph in (tmp_path / "m").glob("*/1/model.onnx"):
            onnx.checker.check_model(graph, full_check=True)
            assert_fully_traced(graph)
        return configs_of(tmp_path / "m")

    return save


def test_independent_rows_are_batched(saved, tmp_path):
    (config,) = saved(cases.scorer).values()
    assert (config.backend, config.max_batch_size, config.HasField("dynamic_batching")) == ("onnxruntime", 64, True)
    assert (shapes(config.input), shapes(config.output)) == ({"ids": [-1], "weight": [1]}, {"scores": [3], "best": [1]})
    assert [one.HasField("reshape") for one in (*config.input, *config.output)] == [False, True, False, True]
    assert [one.data_type for one in config.input] == [schema()["TYPE_INT64"], schema()["TYPE_FP32"]]
    assert set(contents(tmp_path / "m")) == {"manifest.json", "manifest.sha256", "m/config.pbtxt", "m/1/model.onnx"}


def test_batching_can_be_turned_off_and_the_model_named(saved):
    config = saved(cases.scorer, name="rank-2.1", max_batch_size=0)["rank-2.1"]
    assert not config.HasField("dynamic_batching")
    assert shapes(config.input) == {"ids": [-1, -1], "weight": [-1]}


def test_rows_that_meet_are_not_batched(saved):
    config = saved(cases.centred, max_batch_size=8)["m"]
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (0, False)
    assert shapes(config.input) | shapes(config.output) == {
        "x": [-1, 4],
        "scale": [1],
        "centred": [-1, 4],
        "total": [1],
    }


ROWS = Signature(
    "main",
    (TensorSpec("x", "float32", ("n", "k")),),
    (TensorSpec("y", "float32", ("n", 2)),),
    (SizeRange("n", None, None, 2), SizeRange("k", None, None, 3)),
    (),
    Rows(("n",)),
)


@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        ({}, 64),
        ({"rows": None}, 0),
        ({"rows": Rows(("n",), isolated=False)}, 0),
        ({"outputs": (TensorSpec("y", "float32", (2, "n")),)}, 0),
        ({"inputs": (*ROWS.inputs, TensorSpec("shared", "float32", ("k",)))}, 0),
        ({"sizes": (SizeRange("n", 0, 8, 2),)}, 8),
        ({"sizes": (SizeRange("n", 3, None, 4),)}, 0),
        ({"sizes": (SizeRange("n", None, None, 500),)}, 500),
        ({"conditions": (Condition("n < 10", ""), Condition("k > 1", ""))}, 9),
        ({"conditions": (Condition("n % 2 == 1", ""),)}, 0),
        ({"conditions": (Condition("n * k < 1000", ""),)}, 0),
    ],
)
def test_joined_requests_stay_valid(changes, limit):
    assert _limit(replace(ROWS, **changes), None) == limit


def test_states_are_paired_even_when_sorted(saved, tmp_path):
    config = saved(cases.memory)["m"]
    states = config.sequence_batching.state
    assert sorted(states, key=lambda one: one.input_name) == sorted(states, key=lambda one: one.output_name)
    assert (shapes(config.input), shapes(config.output)) == ({"x": [2]}, {"output": [2], "next_calls": [1]})
    for state, buffer in zip(states, cases.Memory().buffers(), strict=True):
        stored = tmp_path / "m/m/initial_state" / state.initial_state[0].data_file
        assert stored.read_bytes() == buffer.numpy().tobytes()


def test_a_cache_ignores_what_triton_starts_it_with(saved, tmp_path):
    past, started = saved(cases.appending)["m"].sequence_batching.state
    assert (list(past.dims), list(past.initial_state[0].dims), started.input_name) == (
        [-1, -1, 4],
        [1, 1, 4],
        "started",
    )
    assert started.initial_state[0].zero_data
    session, x = onnx_session(tmp_path / "m/m/1/model.onnx"), torch.randn(3, 2, 4)
    feed = {"x": x, "past": torch.ones(1, 1, 4), "started": torch.tensor([False])}
    got = session.run(None, {name: one.numpy() for name, one in feed.items()})
    assert_same(got, arrays([x.sum(1), x, torch.tensor([True])]))


def test_the_check_runs_what_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(empty_states, "State", lambda spec, _: State(spec, lambda: memoryview(b"\0")))
    with pytest.raises(ConversionError, match="Nothing was written"):
        cases.appending()[0].convert().save_triton(tmp_path / "m")
    assert not list(tmp_path.iterdir())


def test_the_caller_passes_a_state_that_entry_points_share(saved):
    with pytest.warns(TracemarkWarning, match="cannot keep the state 'h_1', as more than one entry point"):
        configs = saved(cases.shared_state)
    assert list(configs) == ["m", "m.again"]
    for config in configs.values():
        assert not config.HasField("sequence_batching")
        assert {"h_1", "h_1_updated"} <= {*shapes(config.input), *shapes(config.output)}


def test_a_state_stays_in_its_part_of_an_ensemble(saved):
    configs = saved(cases.remembering)
    assert [name for name, one in configs.items() if one.HasField("sequence_batching")] == ["m.part.memory"]
    assert (shapes(configs["m"].input), shapes(configs["m"].output)) == ({"x": [2]}, {"output": [3]})


@pytest.mark.parametrize("case", [cases.layers, cases.sampler, cases.two_heads, cases.remembering])
def test_an_ensemble_keeps_tritons_rules(saved, tmp_path, case):
    configs = saved(case)
    assert configs["m"].platform == "ensemble"
    for name, ensemble in ((name, one) for name, one in configs.items() if one.platform == "ensemble"):
        assert (tmp_path / "m" / name / "1").is_dir()
        known, read = set(shapes(ensemble.input)), set(shapes(ensemble.output))
        for step in ensemble.ensemble_scheduling.step:
            assert set(step.input_map) == set(shapes(configs[step.model_name].input)) != set()
            assert set() < set(step.output_map) <= set(shapes(configs[step.model_name].output))
            assert known.issuperset(step.input_map.values()) and known.isdisjoint(step.output_map.values())
            known.update(step.output_map.values())
            read.update(step.input_map.values())
        assert known == read


def test_entry_points_share_a_batched_part(saved):
    batches = {name: one.max_batch_size for name, one in saved(cases.two_heads).items()}
    assert batches == {"m": 0, "m.tag": 0, "m.part.shared": 64, "m.part.main_head": 64, "m.part.tag_head": 64}


def test_tracemark_opens_a_repository_that_is_in_use(saved, tmp_path):
    saved(cases.remembering)
    folder, module, x = tmp_path / "m", copy.deepcopy(cases.converted(cases.remembering)[1]), torch.randn(2)
    assert verify(folder).format == inspect(folder).format == "triton"
    with (folder / "m.part.memory/config.pbtxt").open("a") as config:
        config.write("instance_group { count: 2 }\n")
    (folder / "notes.txt").touch()
    with Model.open(folder) as model:
        assert_same([model.run(x)["output"] for _ in range(2)], arrays([module(x), module(x)]))
    for path in (folder, folder / "m.part.memory/1/model.onnx"):
        assert "self.h_1.add_(x)" in str(explain(path, "next_memory.h_1"))
    with pytest.raises(ArtifactError, match=r"config\.pbtxt' has changed"):
        verify(folder)
    with pytest.raises(UsageError, match="convert it again with --debug none"):
        strip(folder, symbols=tmp_path / "symbols")
    (folder / "m.part.memory/initial_state/memory.h_1.bin").write_bytes(bytes(8))
    with pytest.raises(ArtifactError, match=r"h_1\.bin' has changed"):
        Model.open(folder)


def test_large_weights_lie_beside_the_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_writer, "LARGEST_INLINE_MODEL", 0)
    cases.converter_of(nn.Linear(64, 64), torch.ones(64)).convert().save_triton(tmp_path / "m", debug="none")
    assert {path.name for path in (tmp_path / "m/m/1").iterdir()} == {"model.onnx", "model.onnx_data"}


def test_names_stay_text(tmp_path):
    name, shapes_ = 'a" } backend: "python\n', ({0: Dim("batch")},)
    converter = cases.converter_of(nn.ReLU(), torch.ones(2), dynamic_shapes=shapes_, output_names=[name])
    converter.convert().save_triton(tmp_path / "my model")
    (config,) = configs_of(tmp_path / "my model").items()
    assert (config[0], config[1].backend, config[1].output[0].name) == ("my_model", "onnxruntime", name)


@pytest.mark.parametrize(
    ("example", "message"),
    [(torch.ones(2, dtype=torch.float8_e4m3fn), "has no float8_e4m3fn"), (torch.ones(0), "has no outputs")],
)
def test_a_tensor_that_triton_lacks_is_refused(tmp_path, example, message):
    with pytest.raises(ConversionError, match=message):
        cases.converter_of(nn.Identity(), example).convert().save_triton(tmp_path / "m")


def test_an_output_that_is_always_empty_is_left_out(tmp_path):
    class Clearing(nn.Module):
        def forward(self, x):
            return {"y": x + 1, "cleared": x[:0]}

    cases.converter_of(Clearing(), torch.ones(2)).convert().save_triton(tmp_path / "m")
    assert shapes(configs_of(tmp_path / "m")["m"].output) == {"y": [2]}


@pytest.mark.parametrize("options", [{"name": "../m"}, {"name": ""}, {"max_batch_size": -1}, {"max_batch_size": True}])
def test_bad_options_are_refused(tmp_path, options):
    with pytest.raises(UsageError, match=r"name has|max_batch_size must"):
        cases.converted(cases.scorer)[0].save_triton(tmp_path / "m", **options)


def test_the_command_leaves_a_users_repository_alone(tracemark):
    model = f"{Path(__file__).parents[4] / 'examples/tiny_decoder.py'}:build"
    status, printed = tracemark("convert", model, "--to", "triton", "-o", "r", "--name", "lm", "--max-batch-size", 8)
    assert (status, configs_of(Path("r"))["lm"].max_batch_size) == (0, 8), printed
    before = contents(Path("r"))
    status, printed = tracemark("convert", model, "--to", "triton", "-o", "r")
    assert status and "must be new or empty" in printed and contents(Path("r")) == before
    assert "only for triton" in tracemark("convert", model, "-o", "m.tmk", "--max-batch-size", 8)[1]
