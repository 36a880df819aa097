"""
A stock Firefox, headless: the one that STEPDIV_FIREFOX names, or else the one on PATH.

Playwright drives only its own build, and drivers change how local files are stored. So this speaks
Marionette, which is JSON over a socket, and leaves Firefox with the settings that a user has.
"""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

_NAMES = ("firefox", "firefox-esr")
PROGRAM = os.environ.get("STEPDIV_FIREFOX") or next(filter(None, map(shutil.which, _NAMES)), None)

_SETTINGS = {
    "marionette.port": 0,
    "remote.prefs.recommended": False,
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
    "browser.aboutwelcome.enabled": False,
    "browser.preonboarding.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
}


def eventually(find):
    for _ in range(1200):
        if found := find():
            return found
        time.sleep(0.1)
    raise TimeoutError("it never came about")


class Firefox:
    def __init__(self, stream):
        self._stream = stream
        self._read()
        self("WebDriver:NewSession")

    def _read(self):
        size = b""
        while (byte := self._stream.read(1)) not in (b":", b""):
            size += byte
        return json.loads(self._stream.read(int(size)))

    def __call__(self, command, **arguments):
        message = json.dumps([0, 1, command, arguments]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._read()
        assert not error, error
        return result.get("value", result) if isinstance(result, dict) else result

    def evaluate(self, expression):
        return self("WebDriver:ExecuteScript", script=f"return {expression}", args=[], sandbox=None)

    def wait_for(self, selector):
        eventually(lambda: self.evaluate(f"!!document.querySelector({json.dumps(selector)})"))

    def load(self, path, address=""):
        self("WebDriver:Navigate", url="about:blank")
        self("WebDriver:Navigate", url=path.as_uri() + address)
        self.wait_for("#detail[data-trace]")

    def reload(self):
        self("WebDriver:Refresh")
        self.wait_for("#detail[data-trace]")

    def new_tab(self):
        """Goes to it, and returns the tab that was left."""
        left = self("WebDriver:GetWindowHandle")
        self.to_tab(self("WebDriver:NewWindow", type="tab")["handle"])
        return left

    def to_tab(self, handle):
        self("WebDriver:SwitchToWindow", handle=handle)

    def texts(self, selector):
        nodes = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{nodes}.map(node => node.textContent)")

    def click(self, selector):
        (node,) = self("WebDriver:FindElement", using="css selector", value=selector).values()
        self("WebDriver:ElementClick", id=node)

    def type(self, keys):
        presses = [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")]
        self("WebDriver:PerformActions", actions=[{"type": "key", "id": "k", "actions": presses}])


@contextmanager
def launched(folder, settings=None):
    """Its profile and its downloads are in the folder, so a second launch is a restart."""
    profile = folder / "profile"
    profile.mkdir(exist_ok=True)
    given = _SETTINGS | {"browser.download.dir": str(folder)} | (settings or {})
    lines = (f'user_pref("{name}", {json.dumps(x)});\n' for name, x in given.items())
    (profile / "user.js").write_text("".join(lines))
    (port := profile / "MarionetteActivePort").unlink(missing_ok=True)
    command = [PROGRAM, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            number = int(eventually(lambda: port.exists() and port.read_text()))
            with socket.create_connection(("127.0.0.1", number), timeout=120) as connection:
                yield (firefox := Firefox(connection.makefile("rwb")))
                firefox("Marionette:Quit", flags=["eForceQuit"])
            process.wait(120)
        finally:
            process.terminate()
