"""Builds the native kernels. Everything else about the package is in pyproject.toml."""

from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

ParallelCompile().install()

cpu = Pybind11Extension(
    "stepdiv._cpu",
    sorted(glob("csrc/cpu/*.cpp")),
    depends=sorted(glob("csrc/**/*.h", recursive=True)),
    cxx_std=17,
    # No -march and no -ffast-math: each file turns on its own instructions, and NaN must propagate.
    extra_compile_args=["-O3", "-ffp-contract=fast"],
)

setup(ext_modules=[cpu])
