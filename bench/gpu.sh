#!/usr/bin/env bash
# Builds, tests and benchmarks the GPU backends in the current Python environment, with no network.
# docs/performance.md lists what must be installed. A failed test does not stop the benchmarks,
# which check their own results, but it does fail the run.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1

"$python" - <<'PYTHON'
import importlib.util, sys
needed = "torch triton transformers pybind11 pytest pytest_benchmark xdist hypothesis typer".split()
if missing := [name for name in needed if not importlib.util.find_spec(name)]:
    sys.exit(f"Missing: {', '.join(missing)}. Where there is a network: pip install '.[test]'")
import torch
sys.exit(0 if torch.cuda.is_available() else "torch sees no CUDA device. For the CPU: make bench")
PYTHON

"$python" setup.py --quiet build_ext --inplace
status=0
"$python" -P -m stepdiv doctor || status=1
"$python" -P -m pytest -q -n 4 tests/core/ops tests/core/tracking -m "" -k "triton or cuda or gpu" || status=1
"$python" -P -m pytest -q bench --record -m headline "$@" || status=1
exit $status
