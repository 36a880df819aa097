"""A headless Chromium: the one that STEPDIV_CHROMIUM names, or else the one on PATH."""

import os
import shutil

_NAMES = ("chromium", "chromium-browser", "google-chrome")
PROGRAM = os.environ.get("STEPDIV_CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)


def launch(playwright):
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = ["--no-first-run", *(f"--disable-{name}" for name in quiet)]
    return playwright.chromium.launch(executable_path=PROGRAM, args=flags)
