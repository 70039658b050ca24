"""The page can be read in either theme, at any width, and with the keyboard alone."""

import itertools
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.helpers.report_page import place_of, selected, visit
from tracemark.debugging.reporting.templates import page_file

AA = 4.5
VIEWS = [
    f"heat=time&line={place_of('hidden = ')}&module=layers.1&precision=int8-dynamic",
    "heat=memory&query=Attention",
    "heat=error&op=fan/Exp_0&line=absent",
]
PANES = {"model": "#modules", "source": "#source", "ops": "#ops", "details": "#details"}

# A canvas turns any CSS colour into numbers, and lays those that are translucent over one another.
PAINT = """
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const paint = (...colours) => {
        for (canvas.fillStyle of colours) canvas.fillRect(0, 0, 1, 1);
        return [...canvas.getImageData(0, 0, 1, 1).data.slice(0, 3)];
    };
"""
PALETTE = f"""(names) => {{ {PAINT}
    const probe = document.body.appendChild(document.createElement("i"));
    return names.map((name) => paint(getComputedStyle((probe.style.color = `var(${{name}})`) && probe).color));
}}"""
# For each piece of text, its colour and each colour that lies behind some of it.
PAIRS = f"""() => {{ {PAINT}
    const pairs = [];
    for (const element of document.querySelectorAll("body :not(script, noscript, option)")) {{
        const hasText = [...element.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim());
        if (!hasText && !element.matches("input, select")) continue;
        const styles = [];
        for (let one = element; one; one = one.parentElement) styles.unshift(getComputedStyle(one));
        if (styles.some((style) => style.opacity !== "1")) throw new Error(`${{element.outerHTML}} is translucent`);
        const fills = styles.map((style) => style.backgroundColor);
        const inks = [styles.at(-1).color, getComputedStyle(element, "::placeholder").color];
        for (const behind of [fills, [...fills, getComputedStyle(element, "::before").backgroundColor]])
            for (const ink of inks) pairs.push([element.className, paint(...behind, ink), paint(...behind)]);
    }}
    return pairs;
}}"""
# The controls and panes that reach past the side of the window.
OVERFLOWING = """() => [...document.querySelectorAll("header *, h2 > *, main > *, #details *, #line-pane *")]
    .filter((one) => one.checkVisibility({ visibilityProperty: true }) && !one.parentElement?.closest(".cut"))
    .filter((one) => one.getBoundingClientRect().right > innerWidth + 0.5)
    .map((one) => one.outerHTML.slice(0, 80))"""


def contrast(one, other):
    """The ratio that WCAG 2 defines, for two sRGB colours."""
    channels = np.array([one, other]) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    darker, lighter = sorted(linear @ [0.2126, 0.7152, 0.0722])
    return (lighter + 0.05) / (darker + 0.05)


def test_the_formula_gives_the_known_ratios():
    assert contrast((0, 0, 0), (255, 255, 255)) == pytest.approx(21)
    assert contrast((0x76,) * 3, (255,) * 3) > AA > contrast((0x77,) * 3, (255,) * 3)


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_every_text_colour_has_contrast_on_every_background(page, theme):
    visit(page, f"theme={theme}")
    inks, fills = (re.findall(rf"(--{role}-\w+):", page_file("page.css")) for role in ("text", "fill"))
    colours = dict(zip(inks + fills, np.array(page.evaluate(PALETTE, inks + fills)), strict=True))
    assert ("--text-faint" in inks, "--fill-hot" in fills) == (True, True)
    # Heat and the faint marks are mixes of two backgrounds.
    for ink, (one, other), share in itertools.product(inks, itertools.combinations(fills, 2), np.linspace(0, 1, 11)):
        assert contrast(colours[ink], colours[one] * share + colours[other] * (1 - share)) >= AA, (ink, one, other)


@pytest.mark.parametrize("theme", ["light", "dark"])
@pytest.mark.sweep
def test_all_the_text_on_the_page_has_contrast(page, theme):
    for view in VIEWS:
        visit(page, f"{view}&theme={theme}").hover("#ops .row >> nth=1")
        pairs = {(name, tuple(ink), tuple(fill)) for name, ink, fill in page.evaluate(PAIRS)}
        assert len(pairs) > 30
        assert [pair for pair in pairs if contrast(*pair[1:]) < AA] == []


OTHER_SIZES = (320, 640), (679, 800), (680, 800), (844, 390), (1060, 700)


@pytest.mark.parametrize("size", [(768, 1024), *(pytest.param(one, marks=pytest.mark.sweep) for one in OTHER_SIZES)])
def test_every_pane_has_room_and_nothing_overflows(page, size):
    page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
    for view, (pane, content) in itertools.product(VIEWS, PANES.items()):
        box = visit(page, f"{view}&pane={pane}").locator(content).bounding_box()
        assert page.is_visible(content)
        assert (box["width"] >= 220, box["height"] >= 80, box["y"] + box["height"] <= size[1]) == (True,) * 3, (
            view,
            pane,
        )
        assert (page.evaluate(OVERFLOWING), page.evaluate("document.documentElement.scrollWidth")) == ([], size[0])


def test_on_a_phone_a_tap_leads_to_the_next_pane_and_back_returns(page):
    def shown():
        return [pane for pane, content in PANES.items() if page.is_visible(content)]

    page.set_viewport_size({"width": 375, "height": 700})
    page.click("#tabs >> text=Model")
    for target, pane in [("#modules .row >> nth=1", "ops"), ("#ops .row", "details"), (".stack .choice", "source")]:
        page.click(target)
        assert shown() == [pane]
    assert page.locator("#source mark:not(.also)").is_visible()
    page.go_back()
    assert shown() == ["details"]


@pytest.mark.sweep
def test_on_a_phone_the_keyboard_follows_the_pane(page):
    page.set_viewport_size({"width": 375, "height": 700})
    page.keyboard.type("/aten.gelu\nj\n")
    assert (selected(page)[:4], page.evaluate("document.activeElement.id")) == ("Gelu", "details")


def test_tab_reaches_every_control(page):
    visit(page, f"heat=memory&line={place_of('hidden = ')}")
    page.evaluate("addEventListener('focusin', (event) => (event.target.dataset.reached = ''))")
    controls = page.locator(":is(button, select, input, .list, [role=slider]):visible")
    for _ in range(controls.count() + 5):
        page.keyboard.press("Tab")
    assert controls.and_(page.locator(":not([data-reached])")).all_inner_texts() == []


def test_the_selection_stays_in_view_as_the_window_shrinks_unless_one_has_scrolled(page):
    visit(page, f"heat=time&query={place_of('x = layer(')}&order=run")
    page.press("#ops", "End")
    page.keyboard.press("u")
    page.set_viewport_size({"width": 768, "height": 600})
    for row in ("#source .current .figure", "#ops [aria-selected=true]"):
        expect(page.locator(row)).to_be_in_viewport()
    page.evaluate("document.getElementById('ops').scrollTop = 0")
    page.set_viewport_size({"width": 768, "height": 500})
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert page.evaluate("document.getElementById('ops').scrollTop") == 0
