"""A report, a profile and a comparison as a notebook shows them: pieces of HTML in one document."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

from tests.helpers.report_page import selected, texts
from tracemark.debugging import diff, explain, inspect, report
from tracemark.debugging.text import byte_size

MARKUP = "\"'></iframe></pre></code><img src=x onerror=alert(1)>$x^2$&amp;"


@pytest.fixture
def display(tab, tmp_path):
    def display(*results):
        outputs = [result._repr_mimebundle_(include=None, exclude=None) for result in results]
        assert [output["text/plain"] for output in outputs] == list(map(str, results))
        cells = "".join(f"<section>{output['text/html']}</section>" for output in outputs)
        (tmp_path / "notebook.html").write_text(f"<!doctype html><meta charset=utf-8>{cells}", encoding="utf-8")
        tab.goto((tmp_path / "notebook.html").as_uri())
        return tab

    return display


@pytest.mark.sweep
def test_two_reports_keep_apart_from_each_other_and_from_the_notebook(display, attending, tmp_path):
    # The second one takes the file of the first.
    reports = [report(attending.folder / name, tmp_path / "r.html") for name in ("m.tmk", "m.onnx")]
    notebook = display(*reports)
    one, other = (frame.element_handle().content_frame() for frame in notebook.locator("iframe").all())
    assert (one.inner_text("h1"), other.inner_text("h1")) == ("m.tmk", "m.onnx")
    assert notebook.evaluate("document.activeElement.tagName") == "BODY"
    before = selected(one), selected(other), notebook.url, notebook.evaluate("history.length")
    one.click("#ops .row >> nth=2")
    assert (selected(one), selected(other), notebook.url, notebook.evaluate("history.length")) == ("Mul_2", *before[1:])
    one.click("#back")
    assert (selected(one), one.is_disabled("#back")) == (before[0], True)
    assert one.evaluate("origin") == "null"


def test_a_frame_that_is_hidden_as_it_loads_opens_at_the_selected_line(tab, attending, tmp_path):
    output = attending.report._repr_mimebundle_()["text/html"]
    (tmp_path / "n.html").write_text(f"<meta charset=utf-8><main hidden style='width: 800px'>{output}", "utf-8")
    tab.goto((tmp_path / "n.html").as_uri())
    frame = tab.query_selector("iframe").content_frame()
    tab.evaluate("document.querySelector('main').hidden = false")
    expect(frame.locator("#source .current .figure")).to_be_in_viewport()


def test_other_results_display_as_they_print(attending):
    path = attending.folder / "m.tmk"
    for result in (inspect(path), explain(path, "table"), diff(path, path)):
        assert result._repr_mimebundle_(include=None, exclude=None) == {"text/plain": str(result)}


def test_a_profile_and_a_comparison_are_tables_that_leave_the_notebook_alone(display, attending):
    measured, compared = attending.profile, attending.comparison
    notebook = display(measured, measured, compared)
    assert notebook.locator("section :is([id], [class], style, script)").count() == 0
    assert texts(notebook, "section b") == [str(one).splitlines()[0] for one in (measured, measured, compared)]
    slowest, first = measured.lines[0], compared.first
    row = texts(notebook, "section:first-child details[open] tbody tr:first-child code")
    assert (row[0], row[-2:]) == (f"{slowest.seconds * 1000:.3f}", [slowest.place, slowest.text])
    assert row[2:6] == list(slowest._work_cells())
    assert f"The {byte_size(measured.memory.peak.nbytes)} of activations" in " ".join(texts(notebook, "summary"))
    assert texts(notebook, "section:last-child code") == ["0.5", "0.0001", first.name, first.verdict, str(first.origin)]


def test_results_with_nothing_in_them_display(display, attending):
    measured = replace(attending.profile, kernels=(), lines=(), modules=(), memory=None)
    assert texts(display(measured, replace(attending.comparison, checks=())), "summary") == []


def test_text_from_an_artifact_stays_text(display, attending, tmp_path):
    lines = (replace(attending.profile.lines[0], file_name=MARKUP, text=f"{MARKUP}\u202e"),)
    checks = (replace(attending.comparison.first, name=MARKUP, details=(MARKUP,)),)
    page = replace(attending.report, notes=(MARKUP,))
    notebook = display(replace(attending.profile, lines=lines), replace(attending.comparison, checks=checks), page)
    assert notebook.locator("img").count() == 0
    assert f"{MARKUP}\\u202e" in texts(notebook, "code")
    assert all(MARKUP in text for text in texts(notebook, "pre")[1:])
