PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint bench bench-scoring

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/tc demo

test: install
	$(BIN)/pytest

# mypy cannot follow the package-dir mapping of pyproject.toml, so it checks an installed copy.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --no-compile --target build/installed .
	cd build/installed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p teachercache

bench: install
	$(BIN)/python benchmarks/step.py $(CORPUS)

bench-scoring: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python benchmarks/scoring.py $(BLIMP)
