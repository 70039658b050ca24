import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.sources import LAYERED, convert_source
from tracemark import UsageError
from tracemark.debugging import compare, profile, report, strip
from tracemark.debugging.comparing.comparison import Comparison, OpCheck, Verdict
from tracemark.debugging.profiling.timings import records_digest
from tracemark.debugging.reading import read_artifact


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reporting")
    convert_source(folder / "other", LAYERED.replace("relu", "tanh"))[1].save_asset(folder / "other.tmk")
    convert_source(folder / "source", LAYERED)[1].save_asset(folder / "m.tmk")
    np.savez(folder / "x.npz", np.ones((5, 4), np.float32))
    (folder / "profile.json").write_text(json.dumps(profile(folder / "m.tmk", folder / "x.npz", runs=1).to_json()))
    relu = read_artifact(folder / "m.tmk").records()["main"].operations[1]
    fault = OpCheck("main", 1, relu.name, relu.origins[0], Verdict.MAKES_ERROR, 0.5, 0.5, 1e-4)
    (folder / "comparison.json").write_text(json.dumps(Comparison("main", (fault,), ()).to_json()))
    return folder


@pytest.fixture(autouse=True)
def copies(folder, tmp_path, monkeypatch):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def data_of(path):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', Path(path).read_text("utf-8"))[1])


@pytest.mark.parametrize(
    ("options", "heats"),
    [
        ("", []),
        ("--inputs x.npz", ["Time", "Memory"]),
        ("--profile profile.json --comparison comparison.json", ["Error", "Time", "Memory"]),
    ],
)
def test_heat_on_the_command_line(tracemark, options, heats):
    code, printed = tracemark("report", "m.tmk", "-o", "out/r.html", "--source-root", "source", *options.split())
    assert (code, printed) == (0, "wrote out/r.html (17 ops)\n")
    assert [heat["name"] for heat in data_of("out/r.html")["heats"] if heat["ops"] and heat["lines"]] == heats


def test_a_stripped_artifact_with_its_symbols_gives_the_same_page():
    stripped = strip("m.tmk", "shipped/m.tmk")
    report("m.tmk", "a.html", profile="profile.json")
    written = report(stripped.path, "b.html", profile="profile.json", symbols=stripped.symbols)
    # The search also knows the numbers that stripping gave the weights.
    assert data_of("a.html") | {"names": None} == data_of("b.html") | {"names": None}
    assert written.notes == ("net.py: the file is not on the import path or under a source root (--source-root)",)


def test_the_page_holds_no_path_of_this_machine(tmp_path):
    report(tmp_path / "m.tmk", "r.html", source_roots=[tmp_path / "source"])
    assert str(tmp_path) not in Path("r.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("other.tmk --profile profile.json", 1, "of another artifact"),
        ("other.tmk --comparison comparison.json", 1, "of another artifact"),
        ("m.tmk --profile comparison.json", 1, "not the output of `tracemark profile --json`"),
        ("m.tmk --comparison profile.json", 1, "not the output of `tracemark compare --json`"),
        ("m.tmk --comparison x.npz", 1, "not the output of `tracemark compare --json`"),
        ("m.tmk --comparison absent.json", 1, "cannot read absent.json"),
        ("m.tmk --inputs x.npz --profile profile.json", 2, "it replaces --profile"),
        ("m.tmk --threads 2", 2, "they need --inputs"),
        ("m.tmk -o other.tmk", 2, "must end in .html"),
    ],
)
def test_bad_input_gets_a_message(tracemark, arguments, code, message):
    got, printed = tracemark("report", *arguments.split())
    assert (got, message in printed, Path("report.html").exists()) == (code, True, False), printed


def test_the_page_never_replaces_what_it_is_made_from():
    with pytest.raises(UsageError, match=r"would overwrite or change m\.tmk"):
        report("m.tmk", "./m.tmk")


PRIVATE = """import torch
TOKEN = "secret at the top"
halve = lambda x: x / 2
def labelled(label):
    return lambda function: function
def make_helper():
    password = "secret around a function"
    def helper(x):
        return x.sin()
    return helper
helper = make_helper()
class Net(torch.nn.Module):
    KEY = "secret of the class"
    def __init__(self):
        super().__init__()
        self.url = "secret beside a lambda"
        self.act = lambda x: x.tanh()
    @labelled("secret in a decorator")
    def forward(self, x):
        behind_an_op = x
        return halve(self.act(helper(behind_an_op)))
class Other:
    def forward(self):
        return "secret in a namesake"
"""


def test_the_page_holds_only_the_functions_behind_ops(tracemark, tmp_path):
    convert_source(tmp_path / "private", PRIVATE)[1].save_asset("p.tmk")
    lines = list(map(list, enumerate(PRIVATE.splitlines(), 1)))
    assert tracemark("report", "p.tmk", "--source-root", "private")[0] == 0
    assert data_of("report.html")["files"][0]["lines"] == [lines[number - 1] for number in (3, 8, 9, 17, 19, 20, 21)]
    assert "secret" not in Path("report.html").read_text("utf-8")
    assert tracemark("report", "p.tmk", "--source-root", "private", "--whole-files")[0] == 0
    assert data_of("report.html")["files"][0]["lines"] == lines


def test_an_op_at_the_top_of_a_module_gives_only_its_lines(tmp_path):
    (tmp_path / "top.py").write_text('TOKEN = "secret"\ny = (\n    x\n    + 1\n)\n')
    source = f"""import torch
TOP = compile(open({str(tmp_path / "top.py")!r}).read(), {str(tmp_path / "top.py")!r}, "exec")
class Net(torch.nn.Module):
    def forward(self, x):
        exec(TOP, names := dict(x=x))
        return names["y"]
"""
    convert_source(tmp_path / "private", source)[1].save_asset("p.tmk")
    report("p.tmk", "r.html")
    assert {one["name"]: one["lines"] for one in data_of("r.html")["files"]}["top.py"] == [[3, "    x"], [4, "    + 1"]]


@pytest.mark.parametrize(
    ("old", "new"),
    [("600", "300"), ("0.5", "0.25"), ("softmax(1)", "softmax(0)"), ("import nn", "import nn; torch.rand(1)")],
)
def test_heat_is_refused_from_an_artifact_with_the_same_op_names(tmp_path, old, new):
    convert_source(tmp_path / "twin", LAYERED.replace(old, new))[1].save_asset("twin.tmk")
    assert records_digest(read_artifact("twin.tmk")) == records_digest(read_artifact("m.tmk"))
    comparison = compare("m.tmk", "m.tmk", "x.npz")
    Path("own.json").write_text(json.dumps(comparison.to_json()))
    for heat in ({"profile": "profile.json"}, {"comparison": comparison}, {"comparison": "own.json"}):
        report("m.tmk", "r.html", **heat)
        with pytest.raises(UsageError, match=r"is of another artifact than twin\.tmk"):
            report("twin.tmk", "r.html", **heat)


@pytest.mark.parametrize("kind", ["onnx", "bundle"])
def test_heat_still_fits_once_the_artifact_is_stripped(tmp_path, kind):
    branching = LAYERED.replace("x.sin()", "torch.cond(x.sum() > 0, lambda x: x * 3, lambda x: x + 2, (x,))")
    getattr(convert_source(tmp_path / "branching", branching)[1], f"save_{kind}")("whole")
    comparison, stripped = compare("whole", "whole", "x.npz"), strip("whole", "bare")
    report("bare", "r.html", comparison=comparison, symbols=stripped.symbols)
    assert [heat["name"] for heat in data_of("r.html")["heats"]] == ["Error"]
