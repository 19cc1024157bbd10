PYTHON ?= python3
PYTHON312 ?= python3.12
BIN := .venv/bin
LLAMA := .venv/llama

.PHONY: demo test lint test-servers test-pi0 test-packaging renderer

demo: .venv/ready renderer
	$(BIN)/verifier-rl demo

test: .venv/ready renderer
	$(BIN)/pytest

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p verifier_rl
	$(BIN)/lint-imports

test-servers: $(LLAMA)/ready
	VERIFIER_RL_LLAMACPP=$(LLAMA) $(BIN)/pytest -m llamacpp tests/test_llamacpp.py

test-pi0: .venv/pi0/ready renderer
	.venv/pi0/bin/pytest -m pi0 tests/test_pi0.py

test-packaging: .venv/ready
	$(BIN)/pytest -m packaging tests/test_package.py

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --editable ".[dev]"
	touch $@

.venv/pi0/ready: pyproject.toml
	$(PYTHON312) -m venv .venv/pi0
	.venv/pi0/bin/pip install --quiet --upgrade pip
	.venv/pi0/bin/pip install --editable ".[local,pi0]" "lerobot[dataset]" hypothesis pytest
	touch $@

$(LLAMA)/ready: .venv/ready tests/prepare_llamacpp.sh
	bash tests/prepare_llamacpp.sh $(LLAMA)
	touch $@

# MuJoCo needs OpenGL. Where it is missing, root installs it, and anyone else is told the command on first use.
renderer:
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && ! dpkg -s $(GL) >/dev/null 2>&1; then \
		apt-get update -qq && apt-get install -y -qq $(GL); fi

GL := libegl1 libegl-mesa0 libgl1-mesa-dri libgl1 libglib2.0-0
