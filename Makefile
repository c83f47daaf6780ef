PYTHON ?= python$(shell cat .python-version)
CUDA ?= cuda12
SIZE ?= quick
JOBS ?= 1
BIN := .venv/bin
READY := .venv/.installed
PYTEST := $(BIN)/pytest -n 2 --dist loadfile
LOWEST := .venv-lowest

.PHONY: demo test test-slow test-lowest notebooks bench docs lint gpu

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

$(READY): pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --editable ".[dev,docs]"
	touch $@

demo: $(READY)
	$(BIN)/gsvgd study

test: $(READY)
	$(PYTEST)

test-slow: $(READY)
	$(PYTEST) -m slow

# The oldest allowed version of each direct dependency.
test-lowest: $(READY)
	$(BIN)/uv venv --clear --python $(PYTHON) $(LOWEST)
	$(BIN)/uv pip install --python $(LOWEST) --resolution lowest-direct --editable ".[arviz,numpyro]"
	$(BIN)/uv pip install --python $(LOWEST) pytest pytest-xdist pot scikit-learn statsmodels
	$(LOWEST)/bin/pytest -n 2 --dist loadfile $(TESTS)

notebooks: $(READY)
	$(BIN)/pytest -n 2 -m slow tests/test_notebooks.py

bench: $(READY)
	$(BIN)/python benchmarks/run.py --size $(SIZE) --jobs $(JOBS) $(CASES)

docs: $(READY)
	$(BIN)/mkdocs build --strict

gpu: $(READY)
	$(BIN)/pip install --quiet "jax[$(CUDA)]"
	JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTEST)
	JAX_PLATFORMS=cuda,cpu $(BIN)/python benchmarks/study.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
