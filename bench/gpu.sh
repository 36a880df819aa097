#!/usr/bin/env bash
# Builds, benchmarks and tests the GPU backends in the current Python environment, with no network.
# docs/performance.md lists what must be installed. Arguments go to pytest.
#
# The first part is the build and the kernels' benchmarks, and ends within BUDGET seconds. A step
# that fails does not stop the next, but it does fail the run. DEVICE=cpu runs without a GPU, and
# TINY=1 on small sizes.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
deadline=$(($(date +%s) + ${BUDGET:-480}))
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
if [ "${DEVICE:-}" = cpu ]; then export CUDA_VISIBLE_DEVICES=; fi

"$python" - <<'PYTHON'
import importlib.util, os, sys
needed = "torch triton transformers pybind11 pytest pytest_benchmark xdist hypothesis typer".split()
if missing := [name for name in needed if not importlib.util.find_spec(name)]:
    sys.exit(f"Missing: {', '.join(missing)}. Where there is a network: pip install '.[test]'")
import torch
if not torch.cuda.is_available() and os.environ.get("DEVICE") != "cpu":
    sys.exit("torch sees no CUDA device. To run this on the CPU: make bench-gpu DEVICE=cpu")
PYTHON

status=0
bench=("$python" -P -m pytest -q --record -m headline)

# Interrupts a command 10 seconds before the deadline, which lets pytest print what it has.
within_budget() {
  local left=$((deadline - $(date +%s) - 10))
  if ((left <= 0)); then
    echo "No time was left in the budget for: $*" >&2
    return 1
  fi
  timeout --verbose --signal=INT --kill-after=10 "$left" "$@"
}

# Status 5 means that the caller's -k left a suite with no cases.
or_fail() { "$@" || [ $? = 5 ] || status=1; }

echo "Part 1: the kernels"
within_budget "$python" setup.py --quiet build_ext --inplace
or_fail within_budget "${bench[@]}" bench/test_kernels.py bench/test_gradients.py \
  --deadline $((deadline - 30)) "$@"

echo "Part 2: losses from hidden states, comparing, generation, memory, and the tests"
for suite in linear comparing generation growth; do or_fail "${bench[@]}" "bench/test_$suite.py" "$@"; done
or_fail "$python" -P -m stepdiv doctor
tests=(-n 4 tests/core/ops tests/core/tracking tests/kernels/test_cuda_kernels.py)
if [ "${TINY:-}" = 1 ]; then tests=(tests/core/ops/test_divergence.py::test_disjoint_peaks); fi
or_fail "$python" -P -m pytest -q "${tests[@]}" -m "" -k "triton or cuda or gpu"
exit $status
