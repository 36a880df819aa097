# Every target but bench-gpu sets up its own environment in .venv.
PYTHON ?= python3
# The release that the tests and the figures were run on. `make TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
BIN := .venv/bin
NATIVE := $(wildcard csrc/*.h csrc/*/*)
# Without these, page faults make the peers look up to three times slower than they are.
FAIR := MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000

# The test environment is installed without bytecode, so imports must be able to cache theirs.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-sanitize lint bench bench-quick bench-backward bench-gpu clean

demo: .venv/.built
	$(BIN)/stepdiv demo

test: .venv/.test
	OMP_WAIT_POLICY=passive $(BIN)/python -P -m pytest -q -n 2 $(ARGS)

test-slow: .venv/.test
	$(BIN)/python -P -m pytest -q -m slow $(ARGS)

test-sanitize: .venv/.test
	PYTHON=$(BIN)/python bash tests/kernels/sanitize.sh $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.bench
	$(FAIR) $(BIN)/python -P -m pytest -q bench --record $(ARGS)

bench-quick: .venv/.bench
	$(FAIR) $(BIN)/python -P -m pytest -q bench/test_kernels.py -m headline -k "not 2048" $(ARGS)

bench-backward: .venv/.test
	$(FAIR) $(BIN)/python -P -m pytest -q bench/test_gradients.py -k "fp32 and not 256" $(ARGS)

bench-gpu:
	PYTHON=$(PYTHON) bash bench/gpu.sh $(ARGS)

clean:
	rm -rf .venv build dist *.egg-info stepdiv/*.so

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.built: pyproject.toml setup.py $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install "$(TORCH)" -e .
	touch $@

# Only a quarter of what is installed is ever imported, so it is byte-compiled then.
.venv/.test: pyproject.toml setup.py $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --no-compile "$(TORCH)" -e ".[test]"
	touch .venv/.built $@

.venv/.bench: .venv/.test
	$(BIN)/python -m pip install trl
	$(BIN)/python -m pip install --no-deps lm-polygraph liger-kernel
	touch $@
