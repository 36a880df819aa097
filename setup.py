"""
Finds the packages and builds the native kernels. Everything else is in pyproject.toml.

Kernels that cannot be built are left out, unless STEPDIV_REQUIRE_CPU_KERNELS is set.
"""

import os
import shutil
import subprocess
import sysconfig
from glob import glob
from pathlib import Path

import pybind11
from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError, CompileError

HEADERS = sorted(glob("csrc/**/*.h", recursive=True) + glob("csrc/cuda/*.cuh"))

CUDA_HOME = os.environ.get("CUDA_HOME", "/usr/local/cuda")
NVCC = shutil.which("nvcc") or shutil.which("nvcc", path=f"{CUDA_HOME}/bin")
NVCC_FLAGS = [
    *("-O3", "-std=c++17", "--shared", "--cudart=static"),
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_90,code=[sm_90,compute_90]",
]

cpu = Pybind11Extension(
    "stepdiv._cpu",
    sorted(glob("csrc/cpu/*.cpp")),
    depends=HEADERS,
    cxx_std=17,
    # No -march and no -ffast-math: each file turns on its own instructions, and NaN must propagate.
    extra_compile_args=["-O3", "-ffp-contract=fast"],
    optional=not os.environ.get("STEPDIV_REQUIRE_CPU_KERNELS"),
)
# Optional, so that an nvcc that does not suit the compiler costs only this backend.
cuda = Extension("stepdiv._cuda", ["csrc/cuda/launch.cu", "csrc/cuda/module.cpp"], optional=True)

WITHOUT = {
    cpu.name: "CPU tensors will use the slower torch backend. The kernels need GCC or Clang.",
    cuda.name: "GPU tensors will use the triton backend, or else the slower torch one.",
}


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        try:
            (self._with_nvcc if ext.name == cuda.name else super().build_extension)(ext)
        except (BaseError, CCompilerError):
            if ext.optional:
                self.warn(f"stepdiv is installed without {ext.name}. {WITHOUT[ext.name]}")
                # One from an earlier build would be called with arguments that it does not know.
                Path(self.get_ext_fullpath(ext.name)).unlink(missing_ok=True)
                if self.editable_mode:
                    Path(self.get_ext_filename(ext.name)).unlink(missing_ok=True)
            raise

    def _with_nvcc(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
        if subprocess.call([str(NVCC), *NVCC_FLAGS, *includes, *ext.sources, "-o", target]):
            raise CompileError("nvcc failed")


ParallelCompile().install()
setup(
    packages=[
        *find_packages(include=["stepdiv", "stepdiv.*"]),
        "stepdiv.kernels",
        "stepdiv.report.assets",
    ],
    ext_modules=[cpu, cuda] if NVCC else [cpu],
    cmdclass={"build_ext": BuildKernels},
)
