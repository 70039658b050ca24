import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers.padded_models import Encoder, converted, padded_batch
from tests.helpers.sources import LAYERED, convert_source, line_of
from tests.helpers.tracing import saved_to_split
from tracemark import Converter, UsageError
from tracemark.debugging import diff, strip
from tracemark.partitioning import ByCut

X = np.linspace(-1, 1, 20, dtype="f").reshape(5, 4)
MOVED = "import torch\n", "import torch\n\n# Every line moves down.\n"


def saved(folder, text, **names):
    convert_source(folder, text, **names)[1].save_asset(folder / "m.tmk")
    return folder / "m.tmk"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    np.savez(folder / "x.npz", x=X)
    return saved(folder, LAYERED)


def edited(*edits):
    text = LAYERED.replace(*MOVED)
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


def judged(base, folder, text, name, limit=None, x=X, **names):
    inputs = (x,) if name in ("outputs", "time") else None
    (check,) = diff(
        base, saved(folder, text, **names), inputs=inputs, fail_on={name: limit}, source_roots=[folder]
    ).checks
    return check


def lines(check):
    return [one.text for one in check.culprits]


def test_an_artifact_passes_against_itself(base):
    difference = diff(base, base, inputs=(X,))
    assert [(one.name, one.passed) for one in difference.checks] == [
        (name, True) for name in ("signature", "outputs", "size", "time")
    ]
    assert (difference.failed, difference.checks[1].change, difference.checks[2].change) == (False, 0, 0)


def test_a_harmless_change_passes_although_the_artifacts_differ(base, tmp_path):
    new = saved(tmp_path, edited("a / b", "a * b.reciprocal()"))
    difference = diff(base, new, inputs={"x": X}, fail_on=["signature", "outputs"])
    assert (difference.differs, difference.failed, len(difference.checks)) == (True, False, 2)


@pytest.mark.parametrize(
    ("edits", "line", "detail"),
    [
        (("y * 0.5", "y * 0.25"), "return x - y * 0.25", "0.5 -> 0.25"),
        (("x = self.layers(x)", "x = x.abs()\n        x = self.layers(x)"), "x = x.abs()", "+ Abs"),
        (("b = x.cos()", "b = x"), "return self.head(a / b).softmax(1)", "- Cos: float32[batch, 4], which was at"),
        (("600, bias=False)", "600, bias=False)\n        self.head.weight.data[7] += 1"), "return self.head", "weight"),
        (("x.sin()", "x.sin().relu() - (-x.sin()).relu()", "x.cos()", "x.cosh()"), "b = x.cosh()", "Cos"),
    ],
    ids=["a constant", "an added op", "a removed op", "a weight", "beside a harmless change"],
)
def test_drift_is_blamed_on_the_change_that_causes_it(base, tmp_path, edits, line, detail):
    check = judged(base, tmp_path, text := edited(*edits), "outputs")
    (culprit,) = check.culprits
    assert (check.passed, culprit.place, detail in culprit.detail) == (False, f"net.py:{line_of(text, line)}", True)
    assert check.change > 1e-3 and check.summary.startswith("output has an error of")


def test_the_limit_on_drift_is_the_callers(base, tmp_path):
    text = edited("y * 0.5", "y * 0.50001")
    assert [judged(base, tmp_path, text, "outputs", limit).passed for limit in (None, 1e-6, 0)] == [True, False, False]


def test_a_nan_is_drift(base, tmp_path):
    check = judged(base, tmp_path, edited("x.cos()", "x.log()"), "outputs", 100)
    assert (check.passed, check.change, lines(check)) == (False, None, ["b = x.log()"])


def test_a_lower_precision_is_held_to_the_same_limit(tmp_path):
    torch.manual_seed(0)
    converter = Converter().add_pytorch_module(torch.nn.Linear(256, 256).eval(), (x := torch.randn(3, 256),))
    for precision in ("fp32", "int8"):
        converter.convert(precision=precision).save_asset(tmp_path / precision)
    results = [diff(tmp_path / "fp32", tmp_path / "int8", inputs=(x,), fail_on={"outputs": one}) for one in (None, 0.1)]
    assert [one.failed for one in results] == [True, False] and "weight" in results[0].checks[0].culprits[0].detail


def test_an_output_that_chance_decides_is_left_out(tmp_path):
    text = LAYERED.replace(".softmax(1)", ".softmax(1), torch.rand_like(x)")
    check = judged(saved(tmp_path / "old", text), tmp_path, text.replace("x.sin()", "x.sin().add(0)"), "outputs")
    assert (check.passed, check.summary.endswith("as chance decides: output_1")) == (True, True)


def test_drift_in_a_state_counts(tmp_path):
    text = LAYERED.replace("a = x.sin()", "a = x.sin()\n        self.total.add_(a.sum(0))")
    text = text.replace("self.head =", "self.register_buffer('total', torch.zeros(4))\n        self.head =")
    check = judged(saved(tmp_path / "old", text), tmp_path, text.replace("a.sum(0)", "a.mean(0)"), "outputs")
    assert (check.passed, lines(check)) == (False, ["self.total.add_(a.mean(0))"])


@pytest.mark.parametrize("name", ["outputs", "time"])
def test_a_new_artifact_that_cannot_run_fails_the_gate(base, tmp_path, name):
    check = judged(base, tmp_path, edited("x.cos()", "x[(x[:, 0] * 100).long()].cos()"), name)
    assert (check.passed, "cannot run these inputs" in check.summary) == (False, True)
    assert lines(check) == ["b = x[(x[:, 0] * 100).long()].cos()"]


@pytest.mark.parametrize(
    ("edits", "names", "blamed"),
    [
        (("600", "700"), {}, ["return self.head(a / b).softmax(1)"]),
        (("return self.head(a / b)", "c = self.head(a / b).double()\n        return c.abs()"), {}, ["c = self.head"]),
        (
            ("return self.head(a / b).softmax(1)", "return self.head(a / b).softmax(1), b"),
            {},
            ["return", "b = x.cos()"],
        ),
        ((), {"input_names": ["features"]}, ["y = self.fc(x).relu()"]),
    ],
    ids=["a shape", "a dtype", "another output", "a new name"],
)
def test_a_changed_signature_is_blamed_on_the_line_that_shapes_it(base, tmp_path, edits, names, blamed):
    check = judged(base, tmp_path, edited(*edits), "signature", **names)
    assert not check.passed
    assert [line[: len(start)] for line, start in zip(lines(check), blamed, strict=True)] == blamed


def test_a_new_condition_is_blamed_on_the_line_that_relies_on_it(base, tmp_path):
    check = judged(base, tmp_path, edited("b = x.cos()", "b = x.cos() + x[2]"), "signature")
    assert (check.passed, lines(check)) == (False, ["b = x.cos() + x[2]"])


def test_parts_are_not_the_signature(base, tmp_path):
    convert_source(tmp_path, LAYERED)[1].partition(ByCut("head")).save_asset(tmp_path / "m.tmk")
    difference = diff(base, tmp_path / "m.tmk", inputs=(X,), fail_on=["signature", "outputs"])
    assert (difference.differs, difference.failed) == (True, False)


def test_growth_in_size_is_blamed_on_the_line_whose_weights_grew(base, tmp_path):
    wider = "nn.Linear(4, 4, bias=False)", "nn.Sequential(nn.Linear(4, 200, False), nn.Linear(200, 4, False))"
    check = judged(base, tmp_path, edited(*wider), "size")
    assert (check.passed, lines(check)) == (False, ["y = self.fc(x).relu()"])
    assert check.change == (tmp_path / "m.tmk").stat().st_size / base.stat().st_size - 1
    assert judged(base, tmp_path, edited(*wider), "size", 10).passed
    assert not diff(tmp_path / "m.tmk", base, fail_on=["size"]).failed


def test_growth_by_an_added_file_is_blamed_on_no_line(base, tmp_path):
    (tmp_path / "words.txt").write_text("word " * 20_000)
    convert_source(tmp_path, LAYERED)[1].save_asset(tmp_path / "m.tmk", files={"words": tmp_path / "words.txt"})
    (culprit,) = diff(base, tmp_path / "m.tmk", fail_on=["size"]).checks[0].culprits
    assert (culprit.place, culprit.detail) == ("", "added files: 0 B -> 100.0 kB")
    limit = (tmp_path / "m.tmk").stat().st_size / base.stat().st_size - 1 - 1e-5
    (check,) = diff(base, tmp_path / "m.tmk", fail_on={"size": limit}).checks
    grown, allowed = map(float, re.findall(r"\+([\d.]+)%", check.summary))
    assert (check.passed, grown > allowed) == (False, True)


def test_growth_in_time_is_blamed_on_the_slow_line(base, tmp_path):
    slow = "b = x.cos() + 0 * x.repeat(1, 2000).sort(1).values[:, :4]"
    check = judged(base, tmp_path, edited("b = x.cos()", slow), "time")
    assert (check.passed, lines(check)[0]) == (False, slow)
    assert not diff(tmp_path / "m.tmk", base, inputs=(X,), fail_on=["time"]).failed


@pytest.mark.sweep
def test_an_artifact_that_can_no_longer_skip_padding_is_slower(tmp_path):
    program = converted(Encoder())
    old = saved_to_split(program, tmp_path / "old.tmk")
    program._module.entry_points["main"].rows = None
    program.save_asset(tmp_path / "new.tmk")
    inputs = padded_batch(300, *[2] * 30)
    outputs, time = diff(old, tmp_path / "new.tmk", inputs=inputs, fail_on=["outputs", "time"]).checks
    assert (outputs.passed, time.passed, "as 1 group of rows, where it ran as" in time.summary) == (True, False, True)


def test_stripped_artifacts_are_blamed_through_their_symbols(base, tmp_path):
    new = strip(saved(tmp_path, edited("x.cos()", "x.cosh()")), tmp_path / "shipped.tmk")
    options = {"symbols": [tmp_path / "shipped.tmk.symbols"], "source_roots": [tmp_path], "fail_on": ["outputs"]}
    assert lines(diff(base, new.path, inputs=(X,), **options).checks[0]) == ["b = x.cosh()"]


@pytest.mark.parametrize("fail_on", [["speed"], {"time": -1}, {"size": float("nan")}, {"signature": 0.1}, 5, []])
def test_a_bad_choice_of_checks_is_refused(base, fail_on):
    with pytest.raises(UsageError):
        diff(base, base, inputs=(X,), fail_on=fail_on)


def test_the_command_exits_with_1_only_if_the_gate_fails(base, tmp_path, tracemark):
    new = saved(tmp_path / "new", edited("x.cos()", "x.cosh()  # \x1b[2J"))
    gate = "diff", base, new, "--source-root", "new", "--inputs", base.with_name("x.npz")
    code, printed = tracemark(*gate, "--fail-on", "outputs", "--fail-on", "signature")
    assert (code, "passed  signature  0 changes\nFAILED  outputs" in printed, "\x1b" in printed) == (1, True, False)
    code, printed = tracemark(*gate, "--fail-on", "outputs=500%", "--json")
    assert (code, json.loads(printed)["differs"], json.loads(printed)["failed"]) == (0, True, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.tmk", "absent.tmk"),
        ("NEW --inputs absent.npz", "absent.npz"),
        ("NEW --inputs wrong.npz", "has size 9 on axis 1"),
        ("NEW --fail-on time", "Give the inputs with --inputs"),
        ("NEW --fail-on speed", "choose from: signature"),
        ("NEW --fail-on size=5", "not a percentage"),
        ("NEW --fail-on size=", "not a percentage"),
        ("NEW --fail-on size=-5%", "from 0 up"),
        ("NEW --fail-on size --inputs wrong.npz", "only for the checks of outputs and of time"),
        ("NEW --inputs wrong.npz --entrypoint other", "the model has main"),
        ("NEW --sarif notes.txt", "not a SARIF log"),
    ],
)
def test_an_error_exits_with_2(base, tracemark, arguments, message):
    np.savez("wrong.npz", x=np.ones((2, 9), "f"))
    Path("notes.txt").write_text("mine")
    code, printed = tracemark("diff", base, *(base if one == "NEW" else one for one in arguments.split()))
    assert (code, message in printed) == (2, True), printed
