"""The page's address holds the whole view, for Back, a reload and a copied link alike."""

import pytest

from tests.helpers.report_page import ATTENDING, click_on, selected, texts, visit
from tests.helpers.sources import line_of

VIEW = """() => [
    location.href,
    document.documentElement.style.colorScheme,
    ...[...document.querySelectorAll("select, input")].map((one) => one.value),
    ...[...document.querySelectorAll("#summary, h2, #findings, #details, #notice")]
        .filter((one) => one.checkVisibility()).map((one) => one.innerText),
    ...[...document.querySelectorAll('[aria-current="true"], #source mark:not(.also)')]
        .filter((one) => one.checkVisibility()).map((one) => one.textContent),
]"""

STEPS = [
    lambda page: page.locator(".node").first.click(),
    lambda page: page.fill("#search", "Where é&#=%"),
    lambda page: page.press("#search", "Escape"),
    lambda page: page.locator("#precisions .row", has_text="fp32").click(),
    lambda page: page.locator('#modules .row[title^="layers:"]').click(),
    lambda page: click_on(page, line_of(ATTENDING, "masked_fill"), "softmax"),
    lambda page: page.locator(".origins .choice").nth(2).click(),
    lambda page: page.locator(".stack .choice").last.click(),
    lambda page: page.locator("#layers button").last.click(),
    lambda page: page.click("#sort"),
    lambda page: page.select_option("#file", "torch/nn/modules/linear.py"),
    lambda page: page.click("#theme"),
    lambda page: page.locator("#heats button", has_text="Memory").click(),
    lambda page: page.select_option("#entry", "fan"),
]


def test_back_forward_and_a_copied_link_give_each_view_again(page):
    views = [page.evaluate(VIEW)]
    for step in STEPS:
        step(page)
        views.append(page.evaluate(VIEW))
        assert views[-1][1:] != views[-2][1:]
    for move, expected in ((page.go_back, views[-2::-1]), (page.go_forward, views[1:])):
        for view in expected:
            move()
            assert page.evaluate(VIEW) == view
    for view in views:
        page.goto(view[0])
        page.reload()
        assert page.evaluate(VIEW) == view


@pytest.mark.sweep
def test_typing_and_moving_through_a_list_are_one_step_each(page):
    opening = selected(page)
    page.keyboard.type("/LayerNorm\n")
    found = selected(page)
    page.keyboard.type("jj")
    assert len({opening, found, selected(page)}) == 3
    page.go_back()
    assert (selected(page), page.input_value("#search")) == (found, "LayerNorm")
    page.go_back()
    assert (selected(page), page.input_value("#search")) == (opening, "")


def test_a_held_key_changes_the_address_when_it_comes_up(page):
    page.keyboard.down("j")
    first = page.evaluate("location.href")
    for _ in range(5):
        page.keyboard.down("j")
    assert page.evaluate("location.href") == first
    page.keyboard.up("j")
    reached = selected(page)
    page.reload()
    assert (selected(page), page.url != first) == (reached, True)


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_a_link_to_an_op_that_does_not_exist_says_so(page, is_reloaded):
    visit(page, "op=main/Gelu_9999&origin=3&frame=1")
    if is_reloaded:
        page.reload()
    assert (selected(page), texts(page, "#ops [aria-selected=true]")) == (None, [])
    assert page.inner_text("#notice").startswith("This report has no op “main/Gelu_9999”. ")
    page.keyboard.press("j")
    assert (selected(page) is None, page.is_visible("#notice")) == (False, False)


@pytest.mark.sweep
def test_whatever_else_a_link_gets_wrong_is_named(page):
    for field in ("entry", "heat", "module", "line", "precision", "order", "origin", "frame", "file", "pane", "theme"):
        visit(page, f"op=fan/Exp_0&{field}=<b>9")
        assert (f"no {field} “<b>9”" in page.inner_text("#notice"), selected(page)) == (True, "Exp_0")
    for address in ("0/13", "constructor", "%"):
        assert f"no “{address}”" in visit(page, address).inner_text("#notice")
