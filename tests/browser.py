"""A headless Chromium: the one that STEPDIV_CHROMIUM names, or else the one on PATH."""

import os
import shutil
from contextlib import contextmanager

_NAMES = ("chromium", "chromium-browser", "google-chrome")
PROGRAM = os.environ.get("STEPDIV_CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)

DESKTOP = {"viewport": {"width": 1300, "height": 800}}
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True}


def launch(playwright):
    off = ("gpu", "quic", "background-networking", "component-update", "sync", "smooth-scrolling")
    flags = ["--no-first-run", *(f"--disable-{name}" for name in off)]
    return playwright.chromium.launch(executable_path=PROGRAM, args=flags)


def load(page, path, address=""):
    page.goto(path.as_uri() + address)
    page.wait_for_selector("#detail[data-trace]")
    return page


def reload(page):
    page.reload()
    page.wait_for_selector("#detail[data-trace]")


@contextmanager
def opened(chromium, path, address="", script=None, **options):
    """Fails on a script's error in any tab, and on any request but for a file beside this one."""
    faults, folder = [], path.parent.as_uri()
    with chromium.new_context(**DESKTOP | options) as context:
        context.on("weberror", lambda fault: faults.append(fault.error.stack))
        context.on("console", lambda message: faults.append(message.text))
        context.on("request", lambda x: x.url.startswith(folder) or faults.append(x.url))
        if script:
            context.add_init_script(script)
        try:
            yield load(context.new_page(), path, address)
        finally:
            assert not faults


def at_trace(page, position):
    page.wait_for_selector(f"#detail[data-trace='{position}']")


def go_to(page, position):
    page.evaluate(f"location.hash = {position}")
    at_trace(page, position)


def settle(page):
    """Until scroll events have been sent, and the page's own short timers have run."""
    page.evaluate(
        "new Promise(done => requestAnimationFrame(() => requestAnimationFrame("
        "() => setTimeout(done, 110))))"
    )


def listed(page):
    """The positions of the traces at the top of the list."""
    return page.eval_on_selector_all("#rows .row", "rows => rows.map(row => +row.id.slice(6))")


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def top_of(page, selector):
    return page.locator(selector).first.bounding_box()["y"]


SEEN = """node => {
    const { left, top } = node.getClientRects()[0];
    return node.contains(document.elementFromPoint(left + 3, top + 5));
}"""


def is_seen(page, selector):
    """Whether its start is in the window, with nothing over it."""
    return page.locator(selector).first.evaluate(SEEN)


def add_filter(page, column, relation, value):
    page.select_option("#column", column)
    page.select_option("#relation", relation)
    page.fill("#value", value)
    page.keyboard.press("Enter")
    page.keyboard.press("Escape")
