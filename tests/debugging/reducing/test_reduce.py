import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tests.helpers import decoders, faulty_engine, long_models, pretrained
from tests.helpers.long_models import Chain, chain_inputs
from tests.helpers.parity import Function
from tests.helpers.planting import line_at, saved
from tracemark import ArtifactError, Converter, UsageError
from tracemark.debugging import reduce, strip
from tracemark.debugging.reducing import graph_files
from tracemark.partitioning import ByCut

FAULTY = faulty_engine.__file__
TESTS = Path(__file__).parents[2]
WITHOUT_TRACEMARK = """
import runpy, sys
sys.modules.update(dict.fromkeys(["tracemark", "onnx", "torch", "ml_dtypes"]))
runpy.run_path(sys.argv[1], run_name="__main__")
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def reduced(model, *inputs, **options):
    saved(Path("m.onnx"), model if isinstance(model, nn.Module) else Function(model), *inputs)
    return reduce("m.onnx", inputs, "bug", threads=1, **options)


def kinds(result):
    written = [node.op_type for node in onnx.load("bug/model.onnx").graph.node]
    assert written == [op.kind for op in result.operations]
    return written


def script():
    """The exit status of the folder's script, and the last line that it prints."""
    done = subprocess.run([sys.executable, "-c", WITHOUT_TRACEMARK, "bug/reproduce.py"], capture_output=True, text=True)
    return done.returncode, (done.stdout + done.stderr).strip().rpartition("\n")[2]


def fails_saying(words):
    status, line = script()
    return status == 1 and words in line


def test_the_command_writes_a_folder_that_shows_a_nan(tracemark):
    saved(Path("m.tmk"), Chain(6, long_models.root_of_negatives), *chain_inputs())
    np.savez("x.npz", *chain_inputs())
    status, printed = tracemark("reduce", "m.tmk", "--inputs", "x.npz", "-o", "bug", "--source-root", TESTS)
    assert (status, printed.startswith("reduced 31 ops to 1, with a NaN")) == (0, True)
    assert sorted(os.listdir("bug")) == [
        "README.txt",
        "driver.py",
        "fault.json",
        "inputs.npz",
        "model.onnx",
        "reproduce.py",
    ]
    for text in (printed, Path("bug/README.txt").read_text()):
        assert "return h.sqrt()" in text and "in layers.4" in text and "holds no real weights or inputs" in text
    onnx.checker.check_model("bug/model.onnx", full_check=True)
    assert fails_saying("it has nan")
    ((name, given),) = np.load("bug/inputs.npz").items()
    np.savez("bug/inputs.npz", **{name: abs(given)})
    assert script()[0] == 0


def test_an_infinity_is_made_and_never_fed_in():
    def masked(x):
        scores = x.sin().masked_fill(x.cos() > -2, -math.inf)
        return (scores * 2).softmax(-1).amax(0)

    result = reduced(masked, torch.randn(3, 4))
    assert kinds(result) == ["Where", "Mul", "Softmax"]
    assert all(np.isfinite(one).all() for one in np.load("bug/inputs.npz").values())


@pytest.mark.sweep
def test_a_harmless_nan_is_passed_over():
    def model(x):
        harmless = torch.where(x > 0, x.sqrt(), 0)
        return (harmless - 9).log()

    assert kinds(reduced(model, torch.randn(9))) == ["Log"]


@pytest.mark.sweep
def test_an_overflow_that_stays_inside_a_kernel_is_not_denied():
    saved(Path("m.tmk"), nn.RMSNorm(8), x := torch.full((2, 8), 1e25))
    with pytest.raises(UsageError, match=r"finds a fault at .*but the result of that op is finite"):
        reduce("m.tmk", (x,), "bug")


def test_a_nan_that_comes_in_is_no_fault_of_an_op():
    with pytest.raises(UsageError, match=r"no op is at fault: the input '\w+' already has nan at \[1\]"):
        reduced(lambda x: x.sin().cos(), torch.tensor([1, math.nan]))
    assert not Path("bug").exists()


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.gain = nn.Parameter(torch.randn(16)), nn.Parameter(torch.randn(16))

    def forward(self, x):
        return (self.mean / x.sin()) * self.gain


NEEDS_A_ONE = """
import struct, sys
model, inputs = (open(name, "rb").read() for name in sys.argv[1:])
sys.exit(b"Div" in model and struct.pack("f", 1) in inputs)
"""


def test_real_values_stay_only_where_they_must_and_that_is_said():
    module, x = Centred(), torch.rand(16).index_fill(0, torch.tensor(3), math.pi / 2).index_fill(0, torch.tensor(4), 1)
    result = reduced(module, x, test=[sys.executable, "-Sc", NEEDS_A_ONE])
    assert (kinds(result), len(result.real_inputs), result.real_weights) == (["Div"], 1, ())
    np.testing.assert_allclose(np.load("bug/inputs.npz")[result.real_inputs[0]], x.sin(), atol=1e-6)
    assert module.mean.detach().numpy()[:1].tobytes() not in Path("bug/model.onnx").read_bytes()
    for text in (str(result), Path("bug/README.txt").read_text()):
        assert "THE FOLDER HOLDS REAL VALUES" in text and f"and the weights: {result.real_inputs[0]}" in text
    assert json.loads(Path("bug/fault.json").read_text())["real_inputs"] == list(result.real_inputs)


def test_a_division_by_zero_needs_neither_real_values_nor_the_places_of_their_zeros():
    x, mask = torch.randn(9, 5, 8), torch.ones(9, 5, 1).index_fill(0, torch.tensor(4), 0)
    result = reduced(lambda x, mask: (x * mask).sum(1) / mask.sum(1), x, mask)
    assert (kinds(result), result.real_inputs, "has NaN at [0, 0]" in result.symptom) == (["Div"], (), True)


def test_a_failed_run_in_a_stripped_artifact(tracemark):
    saved(Path("m.tmk"), Chain(3, long_models.beyond_the_last_row), *chain_inputs())
    strip("m.tmk")
    np.savez("x.npz", *chain_inputs())
    arguments = "reduce", "m.tmk", "--inputs", "x.npz", "-o", "bug", "--json"
    assert "is stripped" in tracemark(*arguments)[1]
    result = json.loads(tracemark(*arguments, "--symbols", "m.tmk.symbols")[1])
    assert (result["fault"], [op["kind"] for op in result["operations"]], result["real_inputs"]) == (
        "run",
        ["Gather"],
        [],
    )
    assert fails_saying("out of data bounds")


def test_a_mismatch_on_opencv():
    result = reduced(Chain(3, long_models.negative_indices), *chain_inputs(), fault="mismatch", engine="opencv")
    assert (kinds(result), result.real_inputs, script()[0]) == (["GatherND"], (), 1)
    Path("bug/driver.py").write_text(Path(FAULTY).with_name("onnx_reference.py").read_text())
    assert subprocess.run([sys.executable, "bug/reproduce.py"], capture_output=True).returncode == 0


@pytest.mark.sweep
def test_an_infinity_that_only_openvinos_rewrite_makes():
    result = reduced(lambda x: (x.neg() * 1e30 * 1e30).sin(), torch.rand(9) * 1e-30, engine="openvino")
    assert (result.fault, kinds(result), result.real_inputs, script()[0]) == ("nan", ["Mul", "Mul"], (), 1)


@pytest.mark.sweep
def test_a_failed_build_of_tensorrt():
    result = reduced(Chain(3, long_models.summed_rows), *chain_inputs(), fault="build", engine="tensorrt:89")
    assert (kinds(result), result.real_inputs) == (["ScatterElements"], ())
    assert line_at(result.operations[0].origins[0], long_models.__file__) == "return h.index_add(0, rows, h)"
    assert script() == (1, "RuntimeError: Unsupported reduction type")


@pytest.mark.sweep
def test_a_failed_build_of_a_graph_that_onnx_runtime_cannot_run():
    inputs = torch.randn(8, 64).bfloat16(), chain_inputs()[1]
    program = (
        Converter().add_pytorch_module(Chain(3, lambda h, rows: h.cos()).bfloat16().eval(), inputs).convert(check=False)
    )
    program.save_onnx("m.onnx", target="tensorrt")
    result = reduce("m.onnx", inputs, "bug", fault="build", engine=f"{FAULTY}:refuse,Cos")
    assert kinds(result) == ["Cos"]


@pytest.mark.parametrize(
    ("what", "symptom"),
    [
        ("crash", "its process was killed by SIGKILL: the kernel is broken"),
        pytest.param("hang", "it gave no answer in 5 s", marks=pytest.mark.sweep),
    ],
)
def test_an_engine_that_kills_its_process_or_hangs(what, symptom):
    options = {"engine": f"{FAULTY}:{what},Exp,Cos", "timeout": 5 if what == "hang" else None}
    result = reduced(lambda x: x.sin().exp().cos().neg(), torch.randn(4), **options)
    assert (result.fault, kinds(result), result.symptom) == ("run", ["Exp", "Cos"], symptom)


@pytest.mark.sweep
def test_random_weights_take_the_place_of_real_ones_in_a_file_of_their_own(monkeypatch):
    monkeypatch.setattr(graph_files, "LARGEST_INLINE_MODEL", 0)
    layer = nn.Linear(40, 40)
    result = reduced(layer, torch.randn(2, 40), fault="mismatch", engine=f"{FAULTY}:negate,Gemm")
    assert (kinds(result), result.real_weights, os.path.getsize("bug/model.onnx.data")) == (["Gemm"], (), 6400)
    for weight in map(onnx.numpy_helper.to_array, onnx.load("bug/model.onnx").graph.initializer):
        assert np.isin(weight, torch.cat([layer.weight.flatten(), layer.bias]).detach()).mean() < 0.01


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("total", torch.full((4,), -50.0))

    def forward(self, x):
        scores = self.first(x).masked_fill(x > 1, -math.inf)
        self.total += self.second(scores.softmax(-1)).sum(0)
        return self.total.sqrt()


def test_a_nan_from_the_state_of_a_later_part():
    converter = Converter().add_pytorch_module(Counting().eval(), (x := torch.tensor([[0.0, 2, 0, 0]]),))
    converter.convert(check=False).partition(ByCut("first"), ByCut("second")).save_asset("m.tmk")
    with pytest.raises(UsageError, match=r"nothing to reduce.*try --fault mismatch"):
        reduce("m.tmk", {"x": x, "total": torch.full((4,), 50.0)}, "bug")
    result = reduce("m.tmk", (x,), "bug")
    assert kinds(result) == ["Sqrt"] and result.part != "main"


class Descending(nn.Module):
    def forward(self, x):
        total = x * 0
        while x.sum() > -40:
            x = x - 1
            total = total + torch.cond(x.sum() < 9, lambda x: (x * 3).sqrt().sin(), lambda x: x.cos(), (x,))
        return total


def test_the_search_goes_into_a_loop_and_its_branch():
    result = reduced(Descending(), torch.full((4,), 3.5))
    assert (kinds(result), result.original_ops > 12, script()[0]) == (["Sqrt"], True, 1)


@pytest.mark.sweep
def test_a_failed_build_in_a_branch_that_is_not_taken():
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.exp().cos().neg(), (x,))

    assert kinds(reduced(model, torch.ones(3), fault="build", engine=f"{FAULTY}:refuse,Cos")) == ["Cos"]


OWN_TEST = """
import sys
word, model, inputs = sys.argv[1:]
assert word == "$(touch marker); *" and open(inputs, "rb").read(2) == b"PK"
held = open(model, "rb").read()
print(len(held))
sys.exit(f"{model} has a cosine" if b"Cos" in held else "another failure" if b"Sin" not in held else 0)
"""


def test_a_command_of_ones_own_runs_without_a_shell():
    Path("my test.py").write_text(OWN_TEST)
    command = f"{sys.executable} -S 'my test.py' '$(touch marker); *'"
    result = reduced(lambda x: x.exp().neg().sin().cos(), torch.randn(4), test=command)
    assert (kinds(result), result.symptom) == (["Cos"], "its process exited with status 1: model.onnx has a cosine")
    assert fails_saying("has a cosine")
    assert not Path("marker").exists()
    elsewhere = subprocess.run([sys.executable, "reproduce.py"], cwd="bug", capture_output=True, text=True)
    assert (elsewhere.returncode, elsewhere.stderr.startswith("the test needs 'my test.py'")) == (2, True)


def test_a_test_may_fail_on_an_op_that_also_serves_as_a_control():
    test = [sys.executable, "-Sc", "import sys; sys.exit(b'Relu' in open(sys.argv[1], 'rb').read())"]
    assert kinds(reduced(lambda x: x.sin().relu(), torch.randn(4), test=test)) == ["Relu"]


def test_names_from_the_artifact_stay_text():
    name = "a\x1b[2J\"'''\n+exit(3)#"
    layers = nn.Sequential()
    layers.add_module(name, Function(lambda x: x.sqrt()))
    result = reduced(layers, -torch.ones(3))
    for text in (str(result), Path("bug/README.txt").read_text()):
        assert "\x1b" not in text and "a\\x1b[2J" in text
    assert (
        Path("bug/reproduce.py").read_bytes()
        == Path(sys.modules[reduce.__module__].__file__).with_name("reproduce.py").read_bytes()
    )


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"fault": "slow"}, UsageError, "choose one of: nan, run, mismatch, build"),
        ({"test": "true", "engine": "opencv"}, UsageError, "neither a fault nor an engine"),
        ({"test": "a 'b"}, UsageError, "no closing quotation"),
        ({"test": " "}, UsageError, "a test is a command"),
        ({"test": ["./no such program"]}, UsageError, "cannot be started"),
        ({"test": [sys.executable, "-Sc", "pass"]}, UsageError, "must fail while the fault is there"),
        ({"test": [sys.executable, "-S", "mistyped.py"]}, UsageError, "no op is at fault.*can't open file"),
        ({"tolerance": 0.1}, UsageError, "only for a mismatch"),
        ({"fault": "mismatch", "tolerance": -1}, UsageError, "a tolerance is a finite number"),
        ({"fault": "mismatch"}, UsageError, "gives the same outputs"),
        ({"output": "."}, ArtifactError, "must be new or empty"),
    ],
)
def test_bad_options_write_nothing(options, error, words):
    saved(Path("m.onnx"), Function(lambda x: x + torch.rand_like(x)), x := torch.ones(2))
    with pytest.raises(error, match=words):
        reduce("m.onnx", (x,), **{"output": "bug"} | options)
    assert os.listdir() == ["m.onnx"]


@pytest.mark.sweep
def test_a_mismatch_in_a_decoder_with_a_cache():
    decoders.with_cache_as_state(step := decoders.causal_model("llama")).convert().save_asset("m.tmk")
    inputs = torch.tensor([[3, 4]]), torch.ones(1, 6, dtype=torch.long), step.past(1, 4)
    result = reduce("m.tmk", inputs, "bug", fault="mismatch", engine=f"{FAULTY}:negate,Sigmoid,Mul")
    assert (kinds(result), result.real_inputs) == (["Sigmoid", "Mul"], ())


@pytest.mark.pretrained
@pytest.mark.sweep
@pytest.mark.parametrize("precision", [None, "int8-dynamic", "int4"])
def test_a_nan_in_a_pretrained_model(precision):
    converter = Converter().add_exported_program(pretrained.exported("minilm"))
    converter.register_lowering(torch.ops.aten.gelu, lambda x, **_: x.sqrt()).convert(precision=precision).save_asset(
        "m.tmk"
    )
    result = reduce("m.tmk", pretrained.workload("minilm").inputs(2, 9), "bug")
    assert (kinds(result), result.real_inputs, result.real_weights, script()[0]) == (["Sqrt"], (), (), 1)
    assert result.operations[0].origins[0].module_path == "model.encoder.layer.0.intermediate.intermediate_act_fn"
