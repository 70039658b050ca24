"""The page's search finds what `explain` finds, and lists that first."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from tests.helpers.engines import save
from tests.helpers.parity import convert, onnx_session
from tests.helpers.report_page import ATTENDING, marked, place_of, selected, texts, visit
from tests.helpers.sources import line_of
from tracemark.debugging import explain, profile, report, strip
from tracemark.debugging.explaining import kernel_queries
from tracemark.debugging.kernels.sessions import likely_setups, load_kernels
from tracemark.debugging.reading import read_artifact
from tracemark.runtime import Model

# The rows that come first, which are read from the list as it scrolls.
LISTED = """(asked) => asked.map(([query, count]) => {
    const [search, list, names] = [document.getElementById("search"), document.getElementById("ops"), []];
    search.value = query;
    search.dispatchEvent(new Event("input"));
    for (let index = 0; index < count; index++) {
        if (!document.getElementById(`ops-${index}`)) {
            list.scrollTop = index * (list.firstChild.firstChild?.offsetHeight ?? 0);
            list.dispatchEvent(new Event("scroll"));
        }
        names.push(document.getElementById(`ops-${index}`)?.title);
    }
    return names;
})"""


@pytest.fixture
def assert_agrees(tab, tmp_path, monkeypatch):
    def assert_agrees(artifact, queries, **options):
        """Each query must be one that `explain` answers."""
        report(artifact, tmp_path / "r.html", **options)
        opened, loaded = read_artifact(artifact, **options), {}

        def load_once(artifact, part, setup):
            key = part, setup.description
            return loaded.get(key) or loaded.setdefault(key, load_kernels(artifact, part, setup))

        monkeypatch.setattr("tracemark.debugging.explaining.explain.read_artifact", lambda *given, **others: opened)
        monkeypatch.setattr(kernel_queries, "load_kernels", load_once)
        wanted = {one: {op.name for op in explain(artifact, one, entrypoint="main").operations} for one in queries}
        tab.goto(f"{(tmp_path / 'r.html').as_uri()}#entry=main")
        found = tab.evaluate(LISTED, [[query, len(names)] for query, names in wanted.items()])
        assert dict(zip(wanted, map(set, found), strict=True)) == wanted

    return assert_agrees


def names_in(path):
    """The name of each kernel that a session makes up, with some nodes, tensors and FX nodes, in several spellings."""
    artifact = read_artifact(path)
    operations = artifact.records()["main"].operations
    own = {name for op in operations for name in (op.name, *op.outputs)}
    kernels = [one for setup in likely_setups(artifact) for one in load_kernels(artifact, "main", setup)]
    made_up = {name for one in kernels if one.operations for name in (one.name, *one.outputs)} - own
    assert made_up
    yield from made_up
    yield from (f"{one.name}_kernel_time" for one in kernels if one.name in made_up)
    yield from (f"Running {one.kind} node. Name:'{one.name}' Status" for one in kernels[::3] if one.operations)
    for op in operations[::7]:
        name = op.name.partition(": ")[0]
        yield from (op.name, op.outputs[0], f"'{name}'", f'"{op.outputs[0]}"', f"%{op.origins[0].fx_node}")
        yield f"{name}_nchwc_token_99"


@pytest.mark.parametrize("file", ["m.tmk", pytest.param("m.onnx", marks=pytest.mark.sweep)])
def test_names_places_modules_and_messages(assert_agrees, attending, file):
    path, line = attending.folder / file, line_of(ATTENDING, "masked_fill")
    places = ["net.py", f"net.py:{line}", f"net.py:{line}:", f"net.py:{line}:55", f"net.py:{line + 2}-{line + 3}"]
    places += [f"C:\\code\\net.py:{line}", "modules/linear.py", f'File "x", at ({place_of("gelu")}:30) it failed']
    places += [f'File "/my code/net.py", line {line}, in forward']
    modules = ["layers.1", "layers.*.norm", "*.norm", "layers.[02]", "layers.[!0].n?rm", "table"]
    *_, first, between, last = read_artifact(path).records()["main"].operations
    layers = [f"{{ForeignNode[{first.name}...{last.name}]}}", f"{first.name} + {last.name}", f"PWN({between.name})"]
    layers += [f"__myl_Add [ONNX Layer: {last.name}] {first.name}", f"Error Code 4: ({last.name}: its output is bad)"]
    layers += [f'While parsing node number 3 [Add -> "{last.outputs[0]}"]: input: "{first.outputs[0]}"']
    ids = np.full((2, 3), 99)
    with pytest.raises(Exception, match=r"bounds|Name:") as failure:
        Model.open(path).run(ids) if file == "m.tmk" else onnx_session(path).run(None, {"ids": ids})
    weight = "layers.2.projection_with_quite_a_long_name.bias"
    errors = [str(failure.value).replace("\n", " ")]
    assert_agrees(path, [*names_in(path), *places, *modules, *layers, *errors, "ids", weight])


@pytest.mark.sweep
def test_kernels_that_change_the_layout(assert_agrees, tmp_path):
    layers = nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Softmax(1), nn.Conv2d(16, 16, 3), nn.MaxPool2d(2))
    convert(layers, (torch.ones(1, 16, 8, 8),)).save_onnx(tmp_path / "m.onnx")
    assert_agrees(tmp_path / "m.onnx", names_in(tmp_path / "m.onnx"))


def test_the_names_that_stripping_hides_and_those_that_it_gives(assert_agrees, attending, tmp_path):
    stripped = strip(attending.folder / "m.onnx", tmp_path / "bare.onnx")
    hidden = read_artifact(stripped.path, stripped.symbols).table.hidden
    queries = [name for pair in hidden.items() if "norm" in pair[1] for name in pair]
    assert queries
    assert_agrees(stripped.path, queries, symbols=stripped.symbols)


@pytest.mark.sweep
def test_a_region_that_tensorrt_fused(assert_agrees, tmp_path):
    save(convert(nn.Sequential(nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 40)), (torch.ones(2, 40),)), tmp_path / "e")
    plan = (tmp_path / "e" / "main.engine").read_bytes().decode("latin-1")
    assert_agrees(tmp_path / "e", [re.search(r"\{ForeignNode\[[^{}\n]*\]\}", plan)[0]])


def test_an_exact_name_comes_before_a_hotter_op_that_contains_it(tab, attending, tmp_path):
    measured = profile(attending.folder / "m.tmk", [np.ones(3, np.float32)], entrypoint="fan", runs=1, threads=1)
    kernels = tuple(replace(one, seconds=float(one.name == "Mul_12")) for one in measured.kernels)
    report(attending.folder / "m.tmk", tmp_path / "r.html", profile=replace(measured, kernels=kernels))
    tab.goto((tmp_path / "r.html").as_uri())
    assert selected(tab) == "Mul_12"
    tab.keyboard.type("/Mul_1")
    assert (selected(tab), texts(tab, "#ops .row > .cut")[:2]) == ("Mul_1", ["Mul_1", "Mul_12"])
    assert texts(tab, "#findings span") == ["1 op with this name, then 4 ops containing this text."]
    tab.fill("#search", "ul_12")
    assert texts(tab, "#findings span") == ["No exact match, but 1 op containing this text."]


def test_a_match_in_another_entry_point_is_offered(page):
    page.fill("#search", "Exp_0")
    assert (selected(page), texts(page, "#findings > *")) == (None, ["No match here.", "1 more in fan"])
    page.click("#findings button")
    assert (selected(page), page.input_value("#entry")) == ("Exp_0", "fan")


def test_a_search_for_a_place_shows_the_origin_there(page):
    visit(page, f"heat=time&query={place_of('heads.mT')}:24")
    assert marked(page)[0].startswith("heads @ heads.mT")


def test_no_query_is_an_error(page):
    for query in ("[9-0]", "[", "\\", "(?<", "*" * 99 + "x", "é😀", "''", "%", "net.py:0-", "ForeignNode[...]"):
        page.fill("#search", query)
        assert page.inner_text("#findings")
