PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv

.PHONY: demo test lint install torch constraints

demo: install
	$(VENV)/bin/nilmbench demo

# Two files at a time, in the order that tests/conftest.py sets.
test: install
	$(VENV)/bin/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

install: $(VENV)/installed

# uv installs in a third of pip's time. Without bytecode, every Ray worker would compile its imports again.
$(VENV)/installed: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --constraint constraints.txt uv
	$(VENV)/bin/uv pip install --quiet --python $(VENV) --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	$(VENV)/bin/python -m compileall -q nilmbench
	touch $@

# The tests of PyTorch models skip without it.
torch: install
	$(VENV)/bin/uv pip install --quiet --python $(VENV) --compile-bytecode --constraint constraints.txt torch

constraints:
	$(VENV)/bin/uv pip compile --quiet --upgrade --universal --python-version $(shell cat .python-version) --extra dev --extra server --extra torch --no-header --no-annotate pyproject.toml -o constraints.txt
