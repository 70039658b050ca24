"""The report as a reader meets it, in headless Chromium."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest

from tests.helpers.bundles import WIDTH, converted
from tests.helpers.report_page import (
    ATTENDING,
    click_on,
    figure,
    kinds,
    marked,
    numbered_line,
    place_of,
    selected,
    texts,
    visit,
)
from tests.helpers.sources import LAYERED, convert_source, line_of
from tracemark.backends.build import read_build
from tracemark.backends.writers.asset import write_asset
from tracemark.debugging import compare, profile, report
from tracemark.debugging.comparing.comparison import Comparison, OpCheck, Verdict
from tracemark.debugging.reading import read_artifact
from tracemark.debugging.text import byte_size

MARKUP = "</script><img src=x onerror=alert(1)><!--{{7*7}}"
SOURCE = LAYERED.replace("a = x.sin()", 'a = ("é😀", x.sin())[1]').replace(
    "b = x.cos()", f"b = x.cos()  # {MARKUP}\u202e"
)
SOURCE = SOURCE.replace("x - y * 0.5", "x - torch.mul(\n            y, 0.5\n        )")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reported")
    program = convert_source(folder, SOURCE, input_names=[MARKUP])[1]
    program.save_asset(folder / "m.tmk")
    program.save_asset(folder / "embedded.tmk", debug="source")
    return folder


@pytest.fixture
def show(tab, folder, tmp_path):
    def show(artifact="m.tmk", **options):
        report(folder / artifact, tmp_path / "report.html", **{"source_roots": [folder], **options})
        tab.goto((tmp_path / "report.html").as_uri())
        return tab

    return show


def source_line(page, fragment):
    return numbered_line(page, line_of(SOURCE, fragment))


def test_an_op_marks_its_exact_range(show):
    page = show()
    for kind, expected in [
        ("Relu", ["self.fc(x).relu()"]),
        ("Sin", ["x.sin()"]),
        ("Mul", ["torch.mul(", "y, 0.5", ")"]),
    ]:
        page.locator("#ops .row", has_text=kind).first.click()
        assert marked(page) == expected


def test_a_line_shows_its_ops_and_a_click_picks_the_smallest_expression(show):
    page = show()
    source_line(page, "self.head(a / b)").locator(".gutter").click()
    assert (kinds(page), texts(page, "#count")) == (["Div", "Gemm", "Softmax"], ["3 of 17"])
    for piece, expected in (("head", "self.head(a / b)"), ("softmax", "self.head(a / b).softmax(1)"), ("/", "a / b")):
        click_on(page, line_of(SOURCE, "self.head(a / b)"), piece)
        assert marked(page) == [expected]
    click_on(page, line_of(SOURCE, "y, 0.5"), "0.5")
    assert marked(page) == ["torch.mul(", "y, 0.5", ")"]
    source_line(page, "x = self.layers(x)").click()
    assert (len(kinds(page)), marked(page)) == (12, ["self.layers(x)"])
    page.locator("#filters button").click()
    assert len(kinds(page)) == 17


def test_the_call_stack_and_the_operands_lead_on(show):
    page = show()
    page.locator("#ops .row").first.click()
    assert "layers.0.fc.weight float32[4, 4]" in page.text_content("#details")
    page.locator(".stack .choice", has_text="linear.py").click()
    assert (page.input_value("#file"), marked(page)[0][:9]) == ("torch/nn/modules/linear.py", "F.linear(")
    page.locator(".stack .choice").last.click()
    assert (page.input_value("#file"), marked(page)) == ("net.py", ["self.layers(x)"])
    page.locator("#details .link", has_text="Relu").click()
    assert marked(page) == ["self.fc(x).relu()"]


def test_the_module_tree_filters_and_folds(show):
    page = show()
    page.locator('#modules .row[title^="layers.1:"]').click()
    assert (kinds(page), texts(page, "#filters bdi")) == (["Gemm", "Relu", "Mul", "Sub"], ["layers.1"])
    page.keyboard.press("ArrowDown")
    assert (kinds(page), texts(page, "#filters bdi")) == (["Gemm"], ["layers.1.fc"])
    for _ in range(4):
        page.keyboard.press("ArrowLeft")
    assert texts(page, "#modules .name") == ["Net", "layers", "head"]


def test_search(show):
    page = show()
    cosine = f"net.py:{line_of(SOURCE, 'x.cos()')}"
    for query, found in [
        ("RELU layers.2 aten.relu", ["Relu"]),
        (cosine, ["Cos"]),
        ("head.weight", ["Gemm"]),
        ("(.*", []),
    ]:
        page.fill("#search", query)
        assert kinds(page) == found
    page.keyboard.press("Escape")
    assert (len(kinds(page)), page.input_value("#search")) == (17, "")


@pytest.mark.sweep
def test_the_keyboard_is_enough(show):
    page = show()
    for keys, expected in [
        ("j", "self.fc(x).relu()"),
        ("k", "self.fc(x)"),
        ("j", "self.fc(x).relu()"),
        ("uuu", "self.layers(x)"),
    ]:
        page.keyboard.type(keys)
        assert marked(page) == [expected]
    page.keyboard.press("End")
    assert marked(page) == ["self.head(a / b).softmax(1)"]
    page.keyboard.type("/aten.sin\n")
    assert (kinds(page), page.evaluate("document.activeElement.id")) == (["Sin"], "ops")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("ArrowDown")
    assert kinds(page) == ["Cos"]
    page.reload()
    assert marked(page) == ["x.cos()"]


def test_light_and_dark(show):
    def is_dark():
        return page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4)) < 128")

    page = show()
    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.keyboard.press("t")
    assert not is_dark()


def test_names_and_source_stay_text(show, folder, tmp_path):
    build = read_build(read_artifact(folder / "m.tmk"))
    (record,) = build.table.records
    first, *rest = record.operations
    origin = first.origins[0]
    stack = tuple(replace(frame, function=MARKUP, file_name=MARKUP) for frame in origin.call_stack)
    origin = replace(origin, module_path=MARKUP, module_class=MARKUP, torch_op=MARKUP, call_stack=stack)
    record = replace(record, operations=(replace(first, name=MARKUP, kind=MARKUP, origins=(origin,)), *rest))
    write_asset(replace(build, table=replace(build.table, records=(record,))), tmp_path / "<b>&amp;.tmk")
    page = show(tmp_path / "<b>&amp;.tmk")
    assert all(MARKUP in page.text_content(pane) for pane in ("#ops", "#details", "#modules", "#file"))
    page.keyboard.type("ji")
    assert MARKUP in page.text_content("#interface")
    assert source_line(page, "x.cos()").locator(".comment").text_content() == f"# {MARKUP}\ufffd"
    assert (page.title(), page.locator("img, b").count()) == ("<b>&amp;.tmk · Tracemark", 0)


def test_a_changed_or_missing_file_is_flagged(show, tmp_path):
    page = show(source_roots=[])
    assert "is not on the import path" in page.text_content("#caveat")
    (tmp_path / "net.py").write_text(SOURCE.replace("relu", "gelu"))
    page = show(source_roots=[tmp_path])
    assert "has changed since the conversion" in page.text_content("#caveat")
    assert ("1 source file changed" in page.text_content("#summary"), "gelu" in page.content()) == (True, False)
    page.locator("#source .row", has_text="Relu").click()
    assert kinds(page) == ["Gemm", "Relu"] * 3
    page = show("embedded.tmk", source_roots=[tmp_path])
    assert ("embedded in the artifact" in page.text_content("#caveat"), marked(page)) == (True, ["self.fc(x)"])


def test_entry_points(show, tmp_path):
    converted()[1].save_bundle(tmp_path / "two")
    page = show(tmp_path / "two")
    assert "ReduceSum" not in kinds(page)
    page.select_option("#entry", "tally")
    assert "ReduceSum" in kinds(page)


def test_heat_from_a_profile_agrees_with_it(show, folder):
    measured = profile(folder / "m.tmk", [np.ones((4096, 4), np.float32)], runs=1, warmup=0, threads=1)
    operations = read_artifact(folder / "m.tmk").records()["main"].operations
    (_, hottest), _ = max(measured.seconds_by_op.items(), key=lambda item: item[1])
    page = show(profile=measured)
    assert texts(page, "#details h3 .faint") == [operations[hottest].name]
    assert (kinds(page)[0], texts(page, "#lines .name")[0]) == (operations[hottest].kind, measured.lines[0].place)
    shown = numbered_line(page, measured.lines[0].line).locator(".heat").text_content()
    assert figure(shown) == pytest.approx(measured.lines[0].seconds, rel=0.02)
    page.keyboard.press("s")
    assert kinds(page) == [op.kind for op in operations]


def test_a_comparison_opens_at_the_op_that_makes_the_error(show, folder):
    def checkpoint(op):
        verdict, error = (Verdict.MAKES_ERROR, math.inf) if op.kind == "Div" else (Verdict.MATCHES, 1e-7)
        return OpCheck("main", op.op_id, op.name, op.origins[0], verdict, error, error, 1e-4)

    operations = read_artifact(folder / "m.tmk").records()["main"].operations
    page = show(comparison=Comparison("main", tuple(map(checkpoint, operations)), ()))
    assert (marked(page), texts(page, "#ops .alarm .heat")) == (["a / b"], ["∞"])
    assert "makes an error" in page.text_content("#details")
    assert texts(page, "#modules .heat")[:2] == ["∞", "1.0e-7"]


def test_an_op_with_two_checks_says_which_is_which_and_notes_are_shown(tab, attending, tmp_path):
    fault = replace(attending.comparison.first, local_error=1.23)
    passing = replace(fault, verdict=Verdict.PASSES_ON, local_error=0, origin=replace(fault.origin, torch_op="dropout"))
    compared = replace(attending.comparison, checks=(fault, passing), notes=("it ran on <b>npu</b>",))
    measured = replace(attending.profile, notes=tuple("abcd"))
    report(attending.folder / "m.tmk", tmp_path / "r.html", comparison=compared, profile=measured)
    tab.goto((tmp_path / "r.html").as_uri())
    assert (texts(tab, "#ops .alarm .heat"), texts(tab, "#notes > *")) == (["1.2"], ["Note: it ran on <b>npu</b>."])
    verdicts = f"{fault.origin.torch_op} makes an error", "dropout passes an error on"
    assert all(verdict in tab.text_content("#details") for verdict in verdicts)
    assert texts(visit(tab, "heat=memory"), "#notes > *") == ["Note: a.", "Note: b.", "and 2 more"]


def test_a_planted_fault_in_a_fused_op_is_shown_where_compare_puts_it(show, tmp_path):
    text = LAYERED.replace("x.cos()", "x.cos().pow(2).mean(-1, keepdim=True)\n        b = x.cos() * (b + 1e-6).rsqrt()")
    module, program = convert_source(tmp_path, text)
    program.save_onnx(tmp_path / "m.onnx", opset=23)
    model = onnx.load(tmp_path / "m.onnx")
    (norm,) = (node for node in model.graph.node if node.op_type == "RMSNormalization")
    next(one for one in norm.attribute if one.name == "epsilon").f = 1.0
    onnx.save(model, tmp_path / "m.onnx")
    found = compare(module, tmp_path / "m.onnx", [np.ones((5, 4), np.float32)])
    page = show(tmp_path / "m.onnx", comparison=found, source_roots=[tmp_path])
    assert texts(page, "#ops .alarm .kind") == ["RMSNormalization"]
    assert texts(page, '.stack [aria-current="true"] .faint') == [str(found.first.origin.source_location)]
    assert marked(page) == ["x.cos() * (b + 1e-6).rsqrt()"]


@pytest.mark.sweep
def test_twenty_thousand_ops_make_no_more_elements_than_a_screenful(show, folder, tmp_path):
    build = read_build(read_artifact(folder / "m.tmk"))
    (record,), part = build.table.records, build.parts["main"]
    more = []
    for op_id in range(len(record.operations), 20_000):
        origin = replace(record.operations[1].origins[0], fx_node=f"relu_{op_id}", module_path=f"deep.{op_id}")
        more.append(replace(record.operations[1], name=f"n{op_id}", outputs=(f"t{op_id}",), origins=(origin,)))
        part.proto.graph.node.append(onnx.helper.make_node("Relu", [f"t{op_id - 1}"], [f"t{op_id}"]))
    table = replace(build.table, records=(replace(record, operations=(*record.operations, *more)),))
    write_asset(replace(build, table=table), tmp_path / "large.tmk")
    page = show(tmp_path / "large.tmk")
    page.keyboard.press("End")
    assert (texts(page, "#count"), texts(page, "#details h3 .faint")) == (["20,000"], ["n19999"])
    assert (texts(page, "#modules .related .name")[-1], page.locator("*").count() < 2000) == ("19999", True)
    page.fill("#search", "deep.12345")
    assert texts(page, "#details h3 .faint") == ["n12345"]


def test_a_click_on_a_fused_expression_picks_the_op_that_does_its_work(page):
    for fragment, piece, kind in [
        ("masked_fill", "masked_fill", "Attention"),
        ("masked_fill", "softmax", "Attention"),
        ("heads.mT", "/ 4", "Attention"),
        ("hidden = ", "projection", "MatMulIntegerToFloat"),
    ]:
        # The order of the ops must not be what decides.
        click_on(visit(page, "heat=time&order=run&file=net.py"), line_of(ATTENDING, fragment), piece)
        assert texts(page, "#details h3 .kind") == [kind]


def test_an_expression_that_the_target_spells_out_has_its_own_op(show, attending):
    page = show(attending.folder / "m.onnx", source_roots=[attending.folder])
    for fragment, piece, kind in [("masked_fill", "softmax", "Softmax"), ("heads.mT", "@", "MatMul")]:
        click_on(visit(page, "file=net.py"), line_of(ATTENDING, fragment), piece)
        assert texts(page, "#details h3 .kind") == [kind]


def test_each_heat_is_under_the_entry_point_that_was_measured(page):
    assert (page.input_value("#entry"), "ms a run" in page.text_content("#summary")) == ("main", True)
    assert texts(page, "#modules .name")[:2] == ["Net", "table"]
    page.select_option("#entry", "fan")
    assert "first divergence" in page.text_content("#summary")
    assert not any(text.endswith("s") for text in texts(page, ".heat"))
    assert (len(texts(page, "#modules .name")), len(texts(page, "#lines .name"))) == (1, 2)
    page.locator("#heats button", has_text="Time").click()
    assert page.input_value("#entry") == "main"


@pytest.mark.parametrize("measured", ["encode", "tally"])
@pytest.mark.parametrize("is_old", [False, True])
def test_a_profile_opens_at_its_entry_point_and_shades_no_other(show, tmp_path, measured, is_old):
    converted()[1].save_asset(tmp_path / "two.tmk")
    found = profile(tmp_path / "two.tmk", [np.ones((2, WIDTH), np.float32)], entrypoint=measured, runs=1, threads=1)
    page = show(tmp_path / "two.tmk", profile=replace(found, entrypoint="", memory=None) if is_old else found)
    assert (page.input_value("#entry"), any(texts(page, "#lines .heat"))) == (measured, True)
    page.select_option("#entry", "tally" if measured == "encode" else "encode")
    assert (texts(page, ".heat"), f"only {measured} was measured" in page.text_content("#summary")) == ([], True)


@pytest.mark.parametrize("width", [1500, 320])
@pytest.mark.parametrize(
    ("fragment", "layer"), [("hidden = ", "layers.{}.projection_with_quite_a_long_name"), ("x = layer(", "layers.{}")]
)
def test_a_shared_line_ranks_its_layers_under_their_whole_names(page, attending, fragment, layer, width):
    page.set_viewport_size({"width": width, "height": 900})
    visit(page, f"heat=time&line={place_of(fragment)}")
    names, times = texts(page, "#layers .name"), list(map(figure, texts(page, "#layers .heat")))
    assert (sorted(names), times) == ([layer.format(index) for index in range(3)], sorted(times, reverse=True))
    seconds = {one.path: one.seconds for one in attending.profile.modules}
    assert times == pytest.approx([seconds[name] for name in names], rel=0.01, abs=1e-6)
    assert page.locator("#layers .name").evaluate_all("all => all.every((one) => one.scrollWidth <= one.clientWidth)")
    page.locator("#layers button").last.click()
    assert texts(page, "#filters bdi") == [names[-1], place_of(fragment)]
    assert all(module.startswith(names[-1]) for module in texts(page, "#ops .module"))


def test_and_more_gives_the_rest(page, attending):
    visit(page, "op=fan/Exp_0")
    page.locator("#details dd .more").press("Enter")
    assert (len(texts(page, "#details dd button:has-text('Mul')")), texts(page, "#details dd .more")) == (12, [])
    assert page.evaluate("document.activeElement.textContent") == "Mul_7"
    visit(page, "op=fan/Concat_13").locator(".graph .more").click()
    assert len(texts(page, "#details dd button:has-text('Mul')")) == 12
    fused = max(read_artifact(attending.folder / "m.tmk").records()["main"].operations, key=lambda op: len(op.origins))
    visit(page, f"op=main/{fused.name}").locator(".origins .more").click()
    assert page.locator(".origins .choice").count() == len(fused.origins)


def test_the_graph_shows_the_neighbours_and_leads_to_them(page):
    def rows():
        return [row.locator(".node > :first-child").all_text_contents() for row in page.locator(".nodes").all()]

    visit(page, "op=fan/Mul_3")
    assert (rows(), page.locator(".graph path").count()) == ([["Exp"], ["Mul"], ["Concat"]], 2)
    page.locator(".node").first.press("Enter")
    assert (rows(), texts(page, ".node.more")) == ([["x"], ["Exp"], ["Mul"] * 3], ["and 9 more"])
    assert page.locator(".graph path").count() == 5
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert selected(page) == "Mul_1"


def test_the_summary_by_precision_adds_up_and_filters(page, attending):
    operations = read_artifact(attending.folder / "m.tmk").records()["main"].operations
    counts = Counter(op.metadata("precision") for op in operations)
    shown = zip(texts(page, "#precisions .name"), texts(page, "#precisions .figure"), strict=True)
    assert {name: int(count.split()[0]) for name, count in shown} == counts
    assert sum(map(figure, texts(page, "#precisions .heat"))) == pytest.approx(attending.profile.seconds, rel=0.02)
    page.locator("#precisions .row", has_text="int8-dynamic").click()
    assert texts(page, "#count") == [f"{counts['int8-dynamic']} of {len(operations)}"]
    assert "in int8-dynamic, as the policy asks for it" in page.text_content("#findings")
    page.fill("#search", "aten.gelu")
    assert (kinds(page), texts(page, "#findings button")) == ([], ["3 more outside the filters"])
    page.locator("#findings button").click()
    assert kinds(page) == ["Gelu"] * 3


def test_the_memory_view_agrees_with_the_profile(page, attending):
    memory = attending.profile.memory
    page.keyboard.press("h")
    assert texts(page, "#memory-facts > *")[:2] == [
        f"Peak {byte_size(memory.peak.nbytes)}",
        f"weights {byte_size(memory.weight_bytes)}",
    ]
    lines = zip(texts(page, "#lines .name"), texts(page, "#lines .heat"), strict=True)
    assert {name: size for name, size in lines if size} == {one.place: byte_size(one.nbytes) for one in memory.lines}
    assert texts(page, "#modules .row:first-child :is(.stored, .heat)") == [
        byte_size(memory.weight_bytes),
        byte_size(memory.peak.nbytes),
    ]
    assert any(f"{one.name}: {one.dtype}{list(one.shape)}" in page.text_content("#details") for one in memory.tensors)
    page.locator("#memory-facts button").click()
    assert page.text_content("#moment") == f"{byte_size(memory.peak.nbytes)} during {memory.peak.kernel}"
    for key, moment in (("End", memory.timeline[-1]), ("ArrowLeft", memory.timeline[-2])):
        page.press("#timeline", key)
        assert page.get_attribute("#timeline", "aria-valuetext") == f"{byte_size(moment.nbytes)} during {moment.kernel}"
    page.click("#timeline", position={"x": 1, "y": 10})
    assert selected(page).partition(": ")[0] == memory.timeline[0].kernel.partition(": ")[0]


def test_a_line_and_an_op_give_their_arithmetic(page, attending):
    line = next(one for one in attending.profile.lines if one.place == place_of("hidden = "))
    visit(page, f"heat=time&line={line.place}&query=MatMulIntegerToFloat")
    assert page.text_content("#line-work").startswith(f"{line.flops / 1e6:,.1f} MFLOP at ")
    assert f"{2 * 8 * 64 * 64 * 64 / 1e6:.1f} MFLOP at " in page.text_content("#details")
