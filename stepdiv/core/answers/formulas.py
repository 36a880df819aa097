"""
Whether two formulas are equal, by math-verify.

A model can write a formula that takes for ever, such as 9^{9^{9^9}}. math-verify's time limit is a
signal, which only the main thread can use, so it runs in a process that can be stopped.
"""

import atexit
import json
import os
import re
import subprocess
import sys
import threading
import warnings
from pathlib import Path

from stepdiv._extras import optional

SECONDS = 5.0

_SIGNS = {"π": r"\pi ", "×": r"\times ", "·": r"\cdot ", "÷": r"\div ", "∞": r"\infty ", "−": "-"}
_SIGNS |= {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "±": r"\pm ", "∪": r"\cup ", "°": r"^\circ "}
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")


def as_latex(text: str) -> str:
    """From the way that formulas are typed, such as 3√5, x**2 and pi/3."""
    text = re.sub(r"(?<![\\a-zA-Z])(?=(?:pi|sin|cos|tan|log|ln|infty)(?![a-z]))", r"\\", text)
    root = r"(?:√|(?<![\\a-zA-Z])sqrt) ?(?:\(((?:[^()]|\([^()]*\))*)\)|\{([^{}]*)\}|([\d.]+|\w))"
    text = re.sub(root, r"\\sqrt{\1\2\3}", text).replace("**", "^").replace("$", "")
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda power: f"^{{{power[0].translate(_RAISED)}}}", text)
    text = re.sub(r"\^(?:\(([^()]*)\)|(-?\d+))", r"^{\1\2}", text)
    return re.sub(r" (?:or|and) |; ", ", ", text).translate(str.maketrans(_SIGNS))


class _Worker:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def ask(self, *formulas: str) -> bool | None:
        if self._process is None:
            command = [sys.executable, "-P", str(Path(__file__).with_name("formula_worker.py"))]
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
            if not self._process.stdout or not self._process.stdout.readline():
                self.stop()
                raise OSError(f"math-verify did not start; to see why, run: {' '.join(command)}")
        process, reply = self._process, ""
        assert process.stdin and process.stdout
        timer = threading.Timer(SECONDS, process.kill)
        timer.start()
        try:
            print(json.dumps(formulas), file=process.stdin, flush=True)
            reply = process.stdout.readline()
        finally:
            timer.cancel()
            timer.join()
            if not reply or process.poll() is not None:
                self.stop()
        return json.loads(reply or "null")

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()


_workers: dict[int, _Worker] = {}
"""By process, since a forked one must not share its parent's."""
atexit.register(lambda: _workers.get(os.getpid(), _Worker()).stop())


def same_formula(answer: str, reference: str) -> bool | None:
    """None if math-verify is not installed, cannot read one of them, or takes too long."""
    try:
        optional("math_verify", "math")
    except ImportError as error:
        warnings.warn(f"Formulas are compared only as text: {error}", stacklevel=1)
        return None
    worker = _workers.setdefault(os.getpid(), _Worker())
    with worker.lock:
        return worker.ask(as_latex(reference), as_latex(answer))
