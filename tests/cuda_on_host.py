"""Builds csrc/cuda against the stand-in of tests/kernels/host_cuda, as stepdiv._cuda."""

import fcntl
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11

TESTS = Path(__file__).parent
SOURCE = TESTS.parent / "csrc" / "cuda"


def _build(library):
    includes = [
        TESTS / "kernels" / "host_cuda",
        pybind11.get_include(),
        sysconfig.get_path("include"),
    ]
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fPIC"]
    # The fibres jump between stacks, which a fortified longjmp takes for a fault.
    command += ["-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-fvisibility=hidden"]
    command += ["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")
    command += ["-D_XOPEN_SOURCE", "-D_DARWIN_C_SOURCE"] * (sys.platform == "darwin")
    command += [f"-I{path}" for path in includes]
    # The bindings do no work, and are slow to optimise.
    bindings = library.with_suffix(".o")
    subprocess.run([*command, "-O0", "-c", SOURCE / "module.cpp", "-o", bindings], check=True)
    command += ["-O1", "-shared", "-o", library, bindings, "-x", "c++", SOURCE / "launch.cu"]
    subprocess.run(command, check=True)


def load(folder):
    """Test processes that share the folder share one build."""
    library = folder / "_cuda.so"
    with open(folder / "_cuda.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _build(library)
    spec = importlib.util.spec_from_file_location("on_host._cuda", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
