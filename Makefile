# Every target but bench-gpu sets up its own environment in .venv.
PYTHON ?= python3
# The release that the tests and the figures were run on. `make TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
# The Triton that this torch pins where it has CUDA.
TRITON := $(if $(filter torch==2.13.0,$(TORCH)),"triton==3.7.1; sys_platform == 'linux'")
BIN := .venv/bin
NATIVE := $(wildcard csrc/*.h csrc/*/*)
# Without these, page faults make the peers look up to three times slower than they are.
FAIR := MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000

WITH_MODELS := tests/hosts tests/core/scoring tests/estimators tests/toolkit/runs tests/cli
# 4.57.0 was withdrawn.
OLDEST := transformers==4.57.1 "huggingface-hub<1" tokenizers==0.22.0

# The test environment is installed without bytecode, so imports must be able to cache theirs.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-oldest test-oldest-triton test-newest-triton test-sanitize
.PHONY: lint clean bench-compare
.PHONY: bench bench-quick bench-backward bench-linear bench-memory bench-generate bench-gpu

demo: .venv/.built
	$(BIN)/stepdiv demo

test: .venv/.test
	OMP_WAIT_POLICY=passive $(BIN)/python -P -m pytest -q -n 2 $(ARGS)

test-slow: .venv/.test test-oldest test-oldest-triton
	$(MAKE) test-newest-triton ARGS="-m slow"
	$(BIN)/python -P -m pytest -q -m slow $(ARGS)

# The tests that run models, on the oldest transformers that pyproject.toml allows. The newer
# huggingface_hub registers a pytest plugin that the older one lacks.
test-oldest: .venv/.test .venv/.oldest
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/python -P -m pytest -q -p no:huggingface_hub \
		$(WITH_MODELS) $(ARGS)

# The Triton kernels' numbers and compiles, on the oldest Triton that pyproject.toml allows.
test-oldest-triton: .venv/.test
	test -d .venv/oldest-triton || \
		$(BIN)/python -m pip install --no-compile --target .venv/oldest-triton triton==3.6.0
	PYTHONPATH=$(CURDIR)/.venv/oldest-triton $(BIN)/python -P -m pytest -q tests/core tests/kernels \
		-k "triton or fallback" $(ARGS)

# Their compiles on the newest Triton, which is what `pip install ".[gpu]"` may take.
test-newest-triton: .venv/.test
	$(BIN)/python -m pip install --no-compile --upgrade --target .venv/newest-triton triton
	PYTHONPATH=$(CURDIR)/.venv/newest-triton $(BIN)/python -P -m pytest -q \
		tests/kernels/test_triton_compiles.py $(ARGS)

test-sanitize: .venv/.test
	PYTHON=$(BIN)/python bash tests/kernels/sanitize.sh $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# ARGS goes to pytest: --record writes bench/results/, and -k picks cases. TINY=1 tries small sizes.
BENCH := $(FAIR) $(BIN)/python -P -m pytest -q

bench: .venv/.bench
	$(BENCH) bench --record $(ARGS)

bench-quick: .venv/.bench
	$(BENCH) bench/test_kernels.py -m "headline and not large" $(ARGS)

bench-backward: .venv/.test
	$(BENCH) bench/test_gradients.py -m "not large" $(ARGS)

bench-linear: .venv/.bench
	$(BENCH) bench/test_linear.py $(ARGS)

bench-memory: .venv/.test
	$(BENCH) bench/test_growth.py $(ARGS)

bench-compare: .venv/.test
	$(BENCH) bench/test_comparing.py $(ARGS)

# For example: make bench-generate ARGS="--model NAME --backend cpu -k one_row"
bench-generate: .venv/.test
	$(BENCH) bench/test_generation.py $(ARGS)

# DEVICE=cpu runs the same script without a GPU.
bench-gpu:
	$(FAIR) PYTHON=$(PYTHON) bash bench/gpu.sh $(ARGS)

clean:
	rm -rf .venv build dist *.egg-info stepdiv/*.so

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.built: pyproject.toml setup.py $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install "$(TORCH)" -e .
	touch $@

# Only a quarter of what is installed is ever imported, so it is byte-compiled then.
.venv/.test: pyproject.toml setup.py $(NATIVE) | $(BIN)/python
	STEPDIV_REQUIRE_CPU_KERNELS=1 $(BIN)/python -m pip install --no-compile "$(TORCH)" $(TRITON) -e ".[test]"
	touch .venv/.built $@

# Without their dependencies, which would hide the environment's own numpy.
.venv/.oldest: Makefile | .venv/.test
	rm -rf .venv/oldest
	$(BIN)/python -m pip install --no-compile --target .venv/oldest --no-deps $(OLDEST)
	$(BIN)/python -m pip install --no-compile --target .venv/oldest requests
	touch $@

.venv/.bench: .venv/.test
	$(BIN)/python -m pip install --no-deps lm-polygraph liger-kernel
	touch $@
