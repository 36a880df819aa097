"""A reviewer's verdicts are never lost, and never turn up in another report."""

import csv
import hashlib

import firefox
import pytest
from browser import PHONE, add_filter, at_trace, go_to, listed, load, opened, reload, texts
from solutions import solutions

from stepdiv.report import write_report

FILL_STORAGE = """(() => {
    for (let size = 2 ** 20, n = 0; size >= 1; n++)
        try { localStorage.setItem(n, "x".repeat(size)) } catch { size /= 2 }
})()"""
BLOCK_STORAGE = """Object.defineProperty(window, "localStorage", {
    get() { throw new DOMException("Access is denied", "SecurityError") }
})"""


def write(path, which=range(6), **options):
    """Trace i is of problem "0-i", and they are listed in that order."""
    traces = solutions()
    write_report([traces[i] for i in which], path, confidence=[*which], **options)
    return path


def verdicts_in(path):
    with path.open(encoding="utf-8-sig") as file:
        return {int(row["group"][2:]): row["verdict"] for row in csv.DictReader(file)}


def downloaded(page, button="#download"):
    with page.expect_download() as download:
        page.click(button)
    return verdicts_in(download.value.path())


def mark(page, position, key):
    go_to(page, position)
    page.keyboard.press(key)


def key_of_the_first_release(position):
    trace = solutions()[position]
    content = f"{trace.group}\0{trace.sample}\0{trace.prompt}\0{trace.text}"
    return "stepdiv verdict t" + hashlib.sha256(content.encode()).hexdigest()[:15]


def test_another_report_neither_shows_nor_changes_them(chromium, tmp_path):
    first = write(tmp_path / "first.html")
    others = write(tmp_path / "part.html", range(4)), write(tmp_path / "same.html", title="other")
    with opened(chromium, first) as page:
        mark(page, 0, "1")
        mark(page, 1, "0")
        # A verdict stands beside the label, and not in its place.
        assert texts(page, "#trace-1 .mark") == ["✓" if solutions()[1].label else "✗", "✗"]
        for other in others:
            load(page, other)
            assert not texts(page, ".yours") and not page.is_visible("#earlier")
            mark(page, 0, "0")
            mark(page, 1, "c")
            assert downloaded(page) == {0: "wrong"}
        assert downloaded(load(page, first)) == {0: "right", 1: "wrong"}


def test_two_tabs_share_them(chromium, tmp_path):
    with opened(chromium, path := write(tmp_path / "report.html")) as page:
        other = load(page.context.new_page(), path)
        mark(page, 0, "1")
        mark(page, 2, "1")
        other.wait_for_selector("#trace-2 .yours")
        mark(other, 1, "0")
        mark(other, 2, "c")
        page.wait_for_selector("#trace-2 .yours", state="detached")
        assert downloaded(page) == downloaded(other) == {0: "right", 1: "wrong"}


def test_a_report_that_is_written_again(chromium, tmp_path):
    with opened(chromium, path := write(tmp_path / "report.html")) as page:
        mark(page, 0, "1")
        mark(page, 5, "0")
        both = {0: "right", 5: "wrong"}
        assert downloaded(load(page, write(tmp_path / "moved.html", by="first_error"))) == both

        load(page, write(path, range(10, 14)))  # another run
        assert not texts(page, ".yours") and not page.is_visible("#earlier")
        load(page, write(tmp_path / "moved.html", range(8)))  # the run has grown
        assert not texts(page, ".yours") and "2 verdicts" in page.inner_text("#earlier")
        mark(page, 5, "1")
        page.click("#copy-earlier")
        assert downloaded(page) == {0: "right", 5: "right"} and not page.is_visible("#earlier")
        assert downloaded(load(page, write(path))) == both


def test_those_of_the_first_release_are_offered_and_left_where_they_are(chromium, tmp_path):
    stored = {key_of_the_first_release(1): "wrong", key_of_the_first_release(9): "right"}
    with opened(chromium, write(tmp_path / "report.html")) as page:
        page.evaluate("stored => Object.assign(localStorage, stored)", stored)
        reload(page)
        assert not texts(page, ".yours") and "1 verdict " in page.inner_text("#earlier")
        page.click("#copy-earlier")
        assert downloaded(page) == {1: "wrong"}
        mark(page, 1, "c")
        reload(page)
        assert not texts(page, ".yours") and not page.is_visible("#earlier")
        assert stored.items() <= page.evaluate("({ ...localStorage })").items()


@pytest.mark.parametrize("script", [FILL_STORAGE, BLOCK_STORAGE], ids=["full", "blocked"])
def test_storage_that_takes_nothing(chromium, tmp_path, script):
    with opened(chromium, write(tmp_path / "report.html"), script=script) as page:
        asked = []
        page.on("dialog", lambda dialog: (asked.append(dialog.type), dialog.accept()))
        page.keyboard.type("1c")
        assert not page.is_visible("#unsaved")
        mark(page, 1, "1")
        mark(page, 2, "0")
        page.go_back()
        at_trace(page, 1)
        reload(page)
        assert asked == ["beforeunload"] and "Not saved: 2 verdicts" in page.inner_text("#unsaved")
        assert downloaded(page, "#download-unsaved") == {1: "right", 2: "wrong"}
        if script == FILL_STORAGE:
            page.evaluate("localStorage.removeItem(0)")
            mark(page, 3, "1")
            assert not page.is_visible("#unsaved")
            assert len(downloaded(load(page.context.new_page(), tmp_path / "report.html"))) == 3


def test_giving_one_twice_keeps_it_and_a_filter_on_them_follows(chromium, tmp_path):
    with opened(chromium, write(tmp_path / "report.html"), **PHONE) as page:
        add_filter(page, "your verdict", "is", "")
        page.dblclick("#verdict [value=right]")
        page.keyboard.type(" 11")
        assert page.get_attribute("#verdict [value=right]", "aria-pressed") == "true"
        assert listed(page) == [1, 2, 3, 4, 5] and page.inner_text("#count").startswith("5 of 6")
        page.keyboard.type("j0")
        at_trace(page, 1)
        reload(page)
        at_trace(page, 1)
        assert listed(page) == [2, 3, 4, 5] and texts(page, ".chip") == ["your verdict is empty ×"]
        assert downloaded(page) == {0: "right", 1: "wrong"}
        page.click("#verdict >> text=clear")
        assert listed(page) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("filtered", [False, True])
def test_a_verdict_that_moves_a_trace_changes_neither_the_next_nor_the_last(
    chromium, tmp_path, filtered
):
    with opened(chromium, write(tmp_path / "report.html")) as page:
        page.select_option("#sort", "your verdict")
        if filtered:
            add_filter(page, "your verdict", "is", "")
        page.click("#trace-2")
        for keys, position in (("0j", 3), ("1j", 4), ("k", 3), ("0j", 4), ("1j", 5)):
            page.keyboard.type(keys)
            at_trace(page, position)
        assert downloaded(page) == {2: "wrong", 3: "wrong", 4: "right"}


needs_firefox = pytest.mark.skipif(
    not firefox.PROGRAM, reason="no firefox on PATH, and STEPDIV_FIREFOX is not set"
)


def mark_in(tab, position, verdict):
    tab.click(f"#trace-{position}")
    tab.wait_for(f"#detail[data-trace='{position}']")
    tab.click(f"#verdict [value={verdict}]")


def downloaded_in(tab, folder, button="#download"):
    (path := folder / "verdicts.csv").unlink(missing_ok=True)
    tab.click(button)
    return firefox.eventually(lambda: path.exists() and verdicts_in(path))


@pytest.mark.slow
@needs_firefox
def test_in_firefox(tmp_path):
    path, both = write(tmp_path / "report.html"), {0: "right", 1: "wrong"}
    with firefox.launched(tmp_path) as tab:
        tab.load(path)
        first = tab.new_tab()
        tab.load(path)
        mark_in(tab, 1, "wrong")
        tab.to_tab(first)
        tab.wait_for("#trace-1 .yours")
        mark_in(tab, 0, "right")
        tab.type(" 1")
        assert downloaded_in(tab, tmp_path) == both
        tab.load(write(tmp_path / "part.html", range(4)))
        assert not tab.texts(".yours, #earlier:not([hidden])")

    with firefox.launched(tmp_path) as tab:
        tab.load(write(path, by="first_error"))
        assert downloaded_in(tab, tmp_path) == both
        tab.evaluate(f"localStorage.setItem('{key_of_the_first_release(2)}', 'right')")
        tab.load(write(path, range(8)))
        assert not tab.texts(".yours")
        tab.click("#copy-earlier")
        tab.evaluate(FILL_STORAGE)
        mark_in(tab, 3, "wrong")
        assert tab.texts("#unsaved:not([hidden]) span") == ["1 verdict"]
        assert downloaded_in(tab, tmp_path, "#download-unsaved") == both | {2: "right", 3: "wrong"}
        tab.reload()
        assert len(tab.texts(".yours")) == 4


@pytest.mark.slow
@needs_firefox
def test_in_firefox_with_storage_turned_off(tmp_path):
    with firefox.launched(tmp_path, {"dom.storage.enabled": False}) as tab:
        tab.load(write(tmp_path / "report.html"))
        mark_in(tab, 1, "wrong")
        tab.reload()
        assert downloaded_in(tab, tmp_path, "#download-unsaved") == {1: "wrong"}
