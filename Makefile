PYTHON ?= python3
CUDA ?= cuda12
BIN := .venv/bin
READY := .venv/.installed
PYTEST := $(BIN)/pytest -n 2 --dist loadfile

.PHONY: demo test test-slow notebooks lint gpu

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/gsvgd study

test: $(READY)
	$(PYTEST)

test-slow: $(READY)
	$(PYTEST) -m slow

notebooks: $(READY)
	$(BIN)/pytest -n 2 -m slow tests/test_notebooks.py

gpu: $(READY)
	$(BIN)/pip install --quiet "jax[$(CUDA)]"
	JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTEST)
	JAX_PLATFORMS=cuda,cpu $(BIN)/python benchmarks/study.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
