# The version in .python-version if it is installed, or else the default one. Asked from /, where pyenv pins none.
PYTHON ?= $(shell ask='import sys; print(sys.executable)'; \
	python$$(cat .python-version) -c "$$ask" 2>/dev/null || (cd / && python3 -c "$$ask"))
VENV ?= .venv
BIN := $(VENV)/bin
LLAMA := $(VENV)/llama
# LeRobot's data extra has no build for Python 3.15.
HAS_LEROBOT_DATA = $(shell $(BIN)/python -c 'import sys; print("yes" * (sys.version_info < (3, 15)))')
# httpcore2 overflows on a timeout of more than 24 days, so a longer one for model downloads is cut to a day.
export HF_HUB_ETAG_TIMEOUT := $(shell asked=$(or $(HF_HUB_ETAG_TIMEOUT),10); echo $$((asked < 86400 ? asked : 86400)))

.PHONY: demo test lint docs test-servers test-vllm test-pi0 test-packaging test-gpu test-browser test-slurm renderer

demo: $(VENV)/ready renderer
	$(BIN)/verifier-rl demo

test: $(VENV)/ready renderer
	$(BIN)/pytest

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p verifier_rl
	$(BIN)/lint-imports

# Zensical formats the signatures with the ruff that it finds on the path.
docs: $(VENV)/ready
	PATH="$(abspath $(BIN)):$$PATH" zensical build --clean --strict

test-servers: $(LLAMA)/ready
	VERIFIER_RL_LLAMACPP=$(LLAMA) $(BIN)/pytest -m llamacpp

test-vllm: $(VENV)/vllm/ready
	VERIFIER_RL_VLLM=$(VENV)/vllm $(BIN)/pytest -m vllm tests/rewards/backends/test_vllm.py

test-pi0: $(VENV)/pi0/ready renderer
	$(VENV)/pi0/bin/pytest -m "pi0 $(if $(HAS_LEROBOT_DATA),,and not lerobot_data)" tests/wrappers/test_pi0.py

test-packaging: $(VENV)/ready renderer
	$(BIN)/pytest -m packaging tests/test_package.py

test-gpu: $(VENV)/ready
	$(BIN)/pytest -m gpu tests/rewards/backends/test_gpu.py
	$(BIN)/verifier-rl bench --jobs rank_gpu progress_gpu
	$(BIN)/verifier-rl bench --jobs rank_gpu --compile

test-browser: $(VENV)/ready
	$(call debian,chromium)
	$(BIN)/pytest -m browser tests/experiments/serve

test-slurm: $(VENV)/ready
	$(call debian,slurmctld slurmd slurm-client munge)
	$(BIN)/pytest -m slurm tests/experiments/compare/test_slurm.py

# hf-libero's cap on MuJoCo rules out every build for this Python. The libero extra brings what it imports.
LIBERO := --no-deps hf-libero==0.1.6

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python --editable ".[dev]"
	$(BIN)/uv pip install --python $(BIN)/python $(LIBERO)
	touch $@

# LeRobot needs older releases of torch and transformers, so it gets an environment of its own.
$(VENV)/pi0/ready: $(VENV)/ready
	$(BIN)/uv venv --clear --python $(BIN)/python $(VENV)/pi0
	$(BIN)/uv pip install --python $(VENV)/pi0/bin/python --editable ".[local,pi0]" hypothesis pytest \
		$(if $(HAS_LEROBOT_DATA),"lerobot[dataset]")
	$(BIN)/uv pip install --python $(VENV)/pi0/bin/python $(LIBERO)
	touch $@

$(LLAMA)/ready: $(VENV)/ready tests/support/prepare_llamacpp.sh
	bash tests/support/prepare_llamacpp.sh $(LLAMA) $(BIN)/python
	touch $@

$(VENV)/vllm/ready: $(VENV)/ready tests/support/prepare_vllm.sh tests/support/vllm_kernels.py
	bash tests/support/prepare_vllm.sh $(VENV)/vllm $(BIN)/python
	touch $@

# MuJoCo needs OpenGL. Where it is missing, root installs it, and anyone else is told the command on first use.
renderer:
	$(call debian,libegl1 libegl-mesa0 libgl1-mesa-dri libgl1 libglib2.0-0)

debian = @if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && ! dpkg -s $(1) >/dev/null 2>&1; then \
	apt-get update -qq && apt-get install -y -qq --no-install-recommends $(1); fi
