import json
from itertools import combinations
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.parity import convert, export
from tests.helpers.tracing import line_with, production_profile
from tracemark import Converter
from tracemark.debugging import profile, read_debug_infos
from tracemark.debugging.profiling.timings import read_profile
from tracemark.errors import ArtifactError
from tracemark.partitioning import ByCut


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(8, width), nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        hidden = self.up(x)
        hidden = F.gelu(hidden)  # activation
        return self.norm(x + self.down(hidden[..., :8]))


class Stack(nn.Sequential):
    def __init__(self, *widths):
        super().__init__(*map(Layer, widths))


class Scores(nn.Module):
    """ONNX Runtime takes the transpose and the scale into the product."""

    def forward(self, x):
        turned = x.transpose(0, 1)
        scores = x @ turned  # product
        return (scores / 8)[:2].exp()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 15, padding=7)

    def forward(self, x):
        x = self.small(x)
        y = self.large(x)  # convolution
        return (x + y).relu()


class Branches(nn.Module):
    def forward(self, x):
        def slow(x):
            ordered = x.sort().values  # sort
            return ordered[:2].clone()

        return torch.cond(x[0] > 0, slow, lambda x: x[:2].neg(), (x,))


class Looping(nn.Module):
    def forward(self, x):
        def step(count, x):
            return count + 1, torch.mm(x, x) * 0  # loop

        return torch.while_loop(lambda count, x: count < 5, step, (torch.tensor(0), x))[1]


PLANTED = {
    "product": (Scores, (512, 1024)),
    "convolution": (Residual, (1, 16, 48, 48)),
    "sort": (Branches, (100_000,)),
    "loop": (Looping, (384, 384)),
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("stack"), convert(Stack(8, 16384, 8), (torch.ones(2, 3, 8),), [(0, 1)])
    program.save_onnx(folder / "m.onnx")
    program.save_asset(folder / "m.tmk")
    inputs = {"input": np.ones((3, 40, 8), "f")}
    np.savez(folder / "x.npz", **inputs)
    production_profile(folder / "m.onnx", inputs, runs=5).rename(folder / "recorded.json")
    return folder


def assert_counted_once(result):
    own = [module.own_seconds for module in result.modules]
    for table in ([line.seconds for line in result.lines], own, result.seconds_by_op.values()):
        assert sum(table) == pytest.approx(result.seconds)
    assert result.attributed == 1


def edited(stack, tmp_path, edit):
    events = json.loads((stack / "recorded.json").read_text())
    (tmp_path / "edited.json").write_text(json.dumps(edit(events)))
    return tmp_path / "edited.json"


def charges(result):
    return sorted((kernel.kind, kernel.shares, kernel.seconds) for kernel in result.kernels)


@pytest.mark.parametrize("mark", PLANTED)
def test_a_planted_slow_line_is_found(mark, tmp_path):
    model, shape = PLANTED[mark]
    x = torch.rand(shape) + 0.1
    program = convert(model(), (x,))
    program.save_asset(tmp_path / "m.tmk")
    program.save_onnx(tmp_path / "m.onnx")
    recorded = production_profile(tmp_path / "m.onnx", {"x": x.numpy()}, runs=12)
    for result in (profile(tmp_path / "m.tmk", [x], threads=1), profile(tmp_path / "m.onnx", recorded=recorded)):
        assert result.lines[0].line == line_with(mark)
        assert result.lines[0].text.endswith(f"# {mark}")
        assert_counted_once(result)
        assert not result.notes


def test_a_planted_slow_module_is_found(tracemark, stack):
    code, printed = tracemark("profile", stack / "m.tmk", "--inputs", stack / "x.npz", "--threads", 1, "--json")
    Path("profile.json").write_text(printed)
    result = read_profile("profile.json")
    assert (code, result.runs, [module.path for module in result.modules[:2]]) == (0, 10, ["", "1"])
    assert json.loads(json.dumps(result.to_json())) == json.loads(printed)
    assert_counted_once(result)


def test_absorbed_ops_are_listed_but_not_charged(stack):
    result = profile(stack / "m.onnx", recorded=stack / "recorded.json")
    operations = read_debug_infos(stack / "m.onnx")[0].operations
    shares = {one.kind: [(operations[op_id].kind, share) for op_id, share in one.shares] for one in result.kernels}
    assert shares["BiasGelu"] == [("Add", 0), ("Gelu", 1)]
    assert shares["SkipLayerNormalization"] == [("Add", 0), ("Add", 0), ("LayerNormalization", 1)]


def test_the_origins_of_a_fused_op_are_charged_for_their_own_work(tmp_path):
    def attend(x, mask):
        scores = x @ x.transpose(2, 3)  # scores
        masked = scores / 2 + mask
        weights = masked.softmax(-1)  # softmax
        return weights @ x  # values

    inputs = torch.rand(1, 2, 128, 16), torch.zeros(1, 1, 128, 128)
    convert(attend, inputs).save_asset(tmp_path / "m.tmk")
    result = profile(tmp_path / "m.tmk", inputs)
    by_line, by_kind = {line.line: line.seconds for line in result.lines}, result.seconds_by_kind
    products = sum(seconds for kind, seconds in by_kind.items() if kind.endswith(("MatMul", "Attention")))
    assert by_line[line_with("scores")] + by_line[line_with("values")] >= products * 0.999
    assert by_line.get(line_with("softmax"), 0) >= by_kind.get("Softmax", 0) * 0.999


def test_warm_up_runs_do_not_count(stack, tmp_path):
    def one_microsecond_after_warm_up(events):
        warm = [event for event in events if event["name"] == "model_run"][2]["ts"]
        return [one | {"dur": 1} if one["cat"] == "Node" and one["ts"] >= warm else one for one in events]

    recorded = edited(stack, tmp_path, one_microsecond_after_warm_up)
    result = profile(stack / "m.onnx", recorded=recorded)
    assert (result.runs, result.seconds) == (3, pytest.approx(len(result.kernels) * 1e-6))
    assert "only its last run" in str(profile(stack / "m.onnx", recorded=recorded, warmup=9))


def test_a_profile_from_another_build_of_onnxruntime(stack, tmp_path):
    def renumbered(events):
        return [one | {"name": one["name"].replace("_token_", "_token_1")} for one in events]

    result = profile(stack / "m.onnx", recorded=edited(stack, tmp_path, renumbered))
    assert charges(result) == charges(profile(stack / "m.onnx", recorded=stack / "recorded.json"))
    assert "matched by name or by order" in str(result)


def test_a_profile_at_a_lower_level(stack):
    level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    result = profile(
        stack / "m.onnx", recorded=production_profile(stack / "m.onnx", dict(np.load(stack / "x.npz")), 3, level)
    )
    assert (result.attributed, result.notes, "Gelu" in result.seconds_by_kind) == (1, (), True)


def test_kernels_that_each_session_numbers_anew(tmp_path):
    class Heads(nn.ModuleList):
        def forward(self, x):
            return [head(x) for head in self]

    x = torch.ones(1, 16, 4, 4)
    convert(Heads(nn.Conv2d(16, 16 * size, 1) for size in range(1, 7)), (x,)).save_onnx(tmp_path / "m.onnx")
    recorded = production_profile(tmp_path / "m.onnx", {"x": x.numpy()})
    events = [one for one in json.loads(recorded.read_text()) if one["name"].startswith("ReorderOutput")]
    channels = {one["name"]: one["args"]["output_type_shape"][0]["float"][1] for one in events}
    operations = read_debug_infos(tmp_path / "m.onnx")[0].operations
    kernels = {f"{one.name}_kernel_time": one for one in profile(tmp_path / "m.onnx", recorded=recorded).kernels}
    heads = {name: int(operations[kernels[name].shares[0][0]].origins[0].module_path) for name in channels}
    assert heads == {name: count // 16 - 1 for name, count in channels.items()}


def test_every_run_starts_from_the_initial_state(tmp_path):
    class Cursor(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("position", torch.zeros(1).long())

        def forward(self, x):
            self.position += 1
            return x.add_(1)[self.position]

    converter = Converter().add_exported_program(export(torch.exp, (torch.ones(2),)))
    converter.add_exported_program(export(Cursor(), (torch.ones(2),)), entrypoint_name="next")
    converter.convert().save_asset(tmp_path / "m.tmk")
    x = np.ones(2, "f")
    result = profile(tmp_path / "m.tmk", [x], entrypoint="next")
    assert ({one.part for one in result.kernels}, result.entrypoint) == ({"next"}, "next")
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("save", ["save_asset", "save_bundle"])
def test_the_parts_of_a_partitioned_program(tmp_path, save):
    x = torch.ones(3, 40, 8)
    getattr(convert(Stack(8, 16384, 8), (x,)).partition(ByCut({"wide": "1"})), save)(tmp_path / "m")
    result = profile(tmp_path / "m", [x], threads=1, trace=tmp_path / "trace.json")
    assert (len({one.part for one in result.kernels}), result.kernels[0].part) == (3, "wide")
    assert_counted_once(result)
    names = {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert names >= {one.part for one in result.kernels}


def test_the_trace_nests_as_perfetto_needs(tracemark, stack):
    code, printed = tracemark("profile", stack / "m.tmk", "--inputs", stack / "x.npz", "--runs", 2, "--trace", "t.json")
    assert (code, "100.0% attributed" in printed, "wrote t.json" in printed) == (0, True, True)
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    tracks = {one["args"]["name"]: one["tid"] for one in events if one["name"] == "thread_name"}
    slices = {name: [one for one in events if one["ph"] == "X" and one["tid"] == tid] for name, tid in tracks.items()}
    assert sum(one["name"] == "main" for one in slices["modules"]) == 2
    assert any(one["name"].endswith(f"test_profile.py:{line_with('activation')}") for one in slices["source lines"])
    for first, second in (pair for track in slices.values() for pair in combinations(track, 2)):
        end = first["ts"] + first["dur"]
        assert first["ts"] <= second["ts"] and (end <= second["ts"] or second["ts"] + second["dur"] <= end)


def test_a_profile_from_trtexec(tracemark, stack):
    named = {op.kind: op for op in reversed(read_debug_infos(stack / "m.onnx")[0].operations)}
    times = {f"{named['MatMul'].name} + {named['Add'].name}": 3, "__myl_Gel_myl0_2": 1}
    layers = [{"name": name, "timeMs": 50 * time, "averageMs": time} for name, time in times.items()]
    Path("times.json").write_text(json.dumps([{"count": 50}, *layers]))
    detail = {"Name": "__myl_Gel_myl0_2", "LayerType": "kgen", "Metadata": f"[ONNX Layer: {named['Gelu'].name}]"}
    Path("layers.json").write_text(json.dumps({"Layers": [detail]}))
    printed = tracemark("profile", stack / "m.onnx", "--from", "times.json")[1]
    assert all(text in printed for text in ("over 50 runs; 75.0% attributed", "--exportLayerInfo", "__myl_Gel_myl0_2"))
    result = profile(stack / "m.onnx", recorded="times.json", layer_info="layers.json")
    assert result.seconds_by_kind == pytest.approx({"MatMul": 0.003, "Gelu": 0.001})
    assert result.lines[1].line == line_with("activation")


def test_profiles_of_other_models_are_refused(stack, tmp_path):
    convert(torch.exp, (torch.ones(2),)).save_onnx(tmp_path / "other.onnx")
    with pytest.raises(ArtifactError, match="is not a profile of"):
        profile(tmp_path / "other.onnx", recorded=stack / "recorded.json")
    with pytest.raises(ArtifactError, match="not the output of"):
        read_profile(stack / "recorded.json")


def layers(width=8, last=nn.Tanh, more=()):
    return nn.Sequential(nn.Linear(8, width), nn.Softmax(1), nn.Linear(width, 8), last(), *more)


def convolutions(width=16):
    return nn.Sequential(nn.Conv2d(16, width, 1), nn.ReLU(), nn.Conv2d(width, 16, 1))


@pytest.mark.parametrize(
    ("build", "shape", "change", "message"),
    [
        (layers, (2, 8), {"width": 16}, r"gives the shape \[2, 8\], not \[2, 16\]"),
        (layers, (2, 8), {"last": nn.Softplus}, "names the node|kernels are unknown"),
        (layers, (2, 8), {"more": [nn.Softmax(0)]}, "never runs Softmax"),
        (convolutions, (1, 16, 4, 4), {"width": 40}, "gives the shape"),
    ],
)
def test_a_profile_of_a_model_that_is_nearly_the_same_is_refused(tmp_path, build, shape, change, message):
    x = torch.ones(shape)
    convert(build(), (x,)).save_onnx(tmp_path / "m.onnx")
    convert(build(**change), (x,)).save_onnx(tmp_path / "other.onnx")
    recorded = {name: production_profile(tmp_path / name, {"input": x.numpy()}) for name in ("m.onnx", "other.onnx")}
    for name, other in (("m.onnx", "other.onnx"), ("other.onnx", "m.onnx")):
        assert profile(tmp_path / name, recorded=recorded[name]).attributed == 1
        with pytest.raises(ArtifactError, match="is not a profile of .*" + f"({message})" * (name == "other.onnx")):
            profile(tmp_path / name, recorded=recorded[other])


@pytest.mark.parametrize(
    ("name", "metadata", "message"),
    [
        ("MatMul_0 + Sin_1", None, "names the node Sin_1"),
        ("{ForeignNode[MatMul_0...Add_900]}", None, "names the node Add_900"),
        ("/fc/Gemm", None, "none of its layers names a node"),
        ("kernel", "[ONNX Layer: MatMul_0]\x1f[ONNX Layer: Sin_1]", "names the node Sin_1"),
        ("MatMul_0", "[ONNX Layer: MatMul_0]", "is of another engine"),
        ("Dense_0.bias + ONNXTRT_Broadcast_7 + MatMul_0_myl0_3 + __myl_Fc_1", None, None),
    ],
)
def test_another_models_files_from_trtexec_are_refused(tracemark, stack, name, metadata, message):
    Path("times.json").write_text(json.dumps([{"count": 5}, {"name": name, "averageMs": 1}]))
    Path("layers.json").write_text(json.dumps({"Layers": [{"Name": "kernel", "Metadata": metadata}]}))
    details = ["--layer-info", "layers.json"] if metadata else []
    code, printed = tracemark("profile", stack / "m.onnx", "--from", "times.json", *details)
    assert (code, (message or "100.0% attributed") in printed) == (int(bool(message)), True), printed


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("", 1, "input 'input' is missing"),
        ("--inputs cut.json", 1, "not an .npz file"),
        ("--inputs x.npz --entrypoint other", 1, "the model has main"),
        ("--inputs x.npz --from cut.json", 2, "replaces --inputs"),
        ("--layer-info cut.json", 2, "needs --from"),
        ("--from cut.json", 1, "is not a profile from ONNX Runtime"),
        ("--from odd.json", 1, "is not a profile from ONNX Runtime"),
        ("--from empty.json", 1, "records no run"),
        ("--from cut.json --trace cut.json", 1, "would overwrite"),
    ],
)
def test_bad_input_gets_a_message(tracemark, stack, arguments, code, message):
    for name, text in {"cut.json": '[{"cat": "Node",', "odd.json": "[1, 2]", "empty.json": "[]"}.items():
        Path(name).write_text(text)
    got, printed = tracemark("profile", stack / "m.tmk", *arguments.split())
    assert (got, message in printed) == (code, True), printed
