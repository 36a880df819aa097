"""Finding one's way in a long trace, and keeping one's place."""

import pytest
from browser import DESKTOP, PHONE, at_trace, is_seen, opened, reload, settle, texts, top_of

on_each_screen = pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])

STEP_250 = ".step:has(.number:text-is('250'))"
PLACE = """[scrollY, ...["detail", "list"].map(id => document.getElementById(id).scrollTop)]"""
HIGHLIGHTED = """name => {
    const ranges = [...CSS.highlights.get(name)].map(part => {
        const range = new Range();
        range.setStart(part.startContainer, part.startOffset);
        range.setEnd(part.endContainer, part.endOffset);
        return range;
    });
    if (!ranges.length) return ["", false];
    const { left, top, height } = ranges[0].getClientRects()[0];
    const there = document.elementFromPoint(left + 2, top + height / 2);
    return [ranges.join(""), there === ranges[0].startContainer.parentNode];
}"""
"""The text under a highlight, and whether its start can be seen."""


def current_step(page):
    return int(page.text_content(".current .number").removesuffix("thinks"))


@on_each_screen
def test_a_far_step_is_reached_and_its_tip_goes_with_it(chromium, long_traces, screen):
    with opened(chromium, long_traces, **screen) as page:
        page.keyboard.press("s")
        settle(page)
        assert current_step(page) == 250 and is_seen(page, STEP_250)

        page.keyboard.press("j")
        at_trace(page, 1)
        assert "thinking" in page.inner_text("h2") and is_seen(page, ".question")
        page.keyboard.press("d")
        settle(page)
        assert texts(page, ".chosen") == [" 250"] and is_seen(page, ".chosen")
        assert page.is_visible("#tip") and page.inner_text("#tip").startswith('" 250"')
        assert 0 < top_of(page, "#tip") - top_of(page, ".chosen") < 40
        page.keyboard.press("n")
        assert current_step(page) == 251 and not page.is_visible("#tip, .chosen")
        page.keyboard.press("d")
        page.evaluate("[window, document.getElementById('detail')].map(x => x.scrollBy(0, 90))")
        settle(page)
        assert not page.is_visible("#tip")

        curve = page.locator("#curves .plot").first
        (curve.tap if screen is PHONE else curve.click)(position={"x": 100, "y": 50})
        settle(page)
        assert 10 < current_step(page) < 120 and is_seen(page, ".current.thinks")
        # Only on a wide screen does the curve stay, and so its tip.
        assert page.is_visible("#tip") == (screen is DESKTOP)


@on_each_screen
def test_arrows_back_and_reload_keep_the_place(chromium, long_traces, screen):
    with opened(chromium, long_traces, "#1", **screen) as page:
        page.focus("#detail")
        page.keyboard.type("tl")
        for _ in range(6):
            page.keyboard.press("PageDown")
        settle(page)
        place = page.evaluate(PLACE)
        page.keyboard.type("ll")
        step = current_step(page)
        assert 10 < step < 120 and is_seen(page, ".chosen")
        assert page.evaluate(PLACE) == pytest.approx(place, abs=page.viewport_size["height"] / 2)

        settle(page)
        place = page.evaluate(PLACE)
        page.keyboard.press("k")
        at_trace(page, 0)
        page.go_back()
        at_trace(page, 1)
        assert page.evaluate(PLACE) == pytest.approx(place, abs=2) and current_step(page) == step
        page.keyboard.press("f")
        settle(page)
        reload(page)
        assert current_step(page) == step and is_seen(page, ".chosen")
        assert not page.is_visible("#overview")


def test_the_place_and_the_headings_stay_at_another_width(chromium, long_traces):
    with opened(chromium, long_traces, "#0") as page:
        page.keyboard.press("s")
        page.locator(STEP_250).evaluate(
            "row => document.getElementById('detail').scrollBy(0, row.getBoundingClientRect().top"
            " - document.querySelector('.headings').getBoundingClientRect().bottom)"
        )
        for width in (1100, 380, 1300):
            settle(page)
            page.set_viewport_size({"width": width, "height": 700})
            settle(page)
            headings = page.locator(".step.headings").bounding_box()
            assert 0 <= headings["y"] < 300 and is_seen(page, "h2")
            assert abs(top_of(page, STEP_250) - headings["y"] - headings["height"]) < 50


@on_each_screen
def test_hits_are_highlighted_and_reached(chromium, long_traces, screen):
    with opened(chromium, long_traces, "#1", **screen) as page:
        page.fill("#search", '"WORDS. line 41 and" "ine 290"')
        page.keyboard.press("Enter")
        assert page.evaluate(HIGHLIGHTED, "current-hit") == ["words.\nLine 41 and", True]
        assert page.evaluate(HIGHLIGHTED, "hit")[0] == "words.\nLine 41 andine 290"
        page.keyboard.press(".")
        assert page.evaluate(HIGHLIGHTED, "current-hit") == ["ine 290", True]
        assert page.text_content("#hit-count") == "2 of 2" and is_seen(page, "#hits")

        page.keyboard.press("k")
        at_trace(page, 0)
        assert page.evaluate(HIGHLIGHTED, "current-hit")[1] and is_seen(page, "h2")
        page.fill("#search", '"plain ｑuestion')
        page.keyboard.press("Enter")
        assert page.evaluate(HIGHLIGHTED, "hit") == ["plain question", True]
        page.keyboard.press("x")
        assert not page.evaluate(HIGHLIGHTED, "hit")[0] and not page.is_visible("#hits")


def test_thinking_overlaps_nothing_on_a_phone(chromium, long_traces):
    with opened(chromium, long_traces, "#1", **PHONE) as page:
        page.keyboard.press("t")
        spilled = page.eval_on_selector_all(
            ".step > *, #title, #title > *",
            "all => all.filter(x => x.scrollWidth > x.clientWidth + 1).map(x => x.outerHTML)",
        )
        assert page.is_visible(".thinks small") and spilled == []
