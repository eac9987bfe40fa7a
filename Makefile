PYTHON ?= python3
PEERS_PYTHON ?= python3.14
BIN := .venv/bin
PYTEST_OPTIONS := -q -n auto --maxprocesses 8 --dist loadfile
PYTEST := $(BIN)/pytest $(PYTEST_OPTIONS)

.PHONY: demo test quick test-all lint peers reference gpu-check

demo: .venv/installed
	$(BIN)/sealbook run layerdrop-digits --open

test: .venv/installed-dev
	$(PYTEST) -m 'not extended'

# For the edit loop: no Postgres, browser or long study. tests/schedule.py has the rule.
quick: .venv/installed-dev
	$(PYTEST) -m 'not slow'

# `make test`, and then the tests that are slow by nature.
test-all: test
	$(PYTEST) -m extended

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Tries this machine's GPU, and writes gpu-check.json. Exits with 2 if there is no usable card.
gpu-check: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu_check

# Installs the tools that the benchmarks compare with, in an environment of their own.
peers: .venv-peers/installed

# Generates docs/cli.md from the commands' help, and docs/api.md from docstrings. Tests check that both are current.
reference: .venv/installed-dev
	$(BIN)/python -m tests.cli_reference
	$(BIN)/python -m tests.api_reference

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ .venv/installed

.venv-peers/installed: benchmarks/peers.txt
	$(PEERS_PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --upgrade -r benchmarks/peers.txt
	touch $@
