#!/usr/bin/env bash
# Runs the CPU kernels' tests, forward and backward, under the address and undefined-behaviour
# sanitizers. It builds into a temporary copy of the package, so the normal extension stays as it is.
# Needs Linux and GCC. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
compiler=${CXX:-g++}
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

cp -RL stepdiv "$folder"
rm -f "$folder"/stepdiv/*.so
"$compiler" -std=c++17 -O1 -g1 -ffp-contract=fast -shared -fPIC -fvisibility=hidden \
  -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all \
  $("$python" -m pybind11 --includes) csrc/cpu/*.cpp -o "$folder/stepdiv/_cpu.so"

# Python is not instrumented, so the runtime must be loaded first, with the C++ library whose
# exceptions it intercepts. Python and torch never free some memory, so leaks are not looked for.
LD_PRELOAD="$("$compiler" -print-file-name=libasan.so) $("$compiler" -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 PYTHONPATH=$folder \
  "$python" -P - "$folder" "$@" <<'PYTHON'
import sys

import pytest
from stepdiv import _cpu

assert _cpu.__file__.startswith(sys.argv[1]), f"{_cpu.__file__} is not the sanitized build"
# A report goes straight to the terminal, since the process ends with it.
options = ["-q", "--capture=sys", "-k", "cpu", "tests/core/ops", "tests/core/tracking"]
sys.exit(pytest.main(options + sys.argv[2:]))
PYTHON
