MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
SCHEME ?= fp8-row
OUTPUT ?= output/$(shell basename "$(MODEL)")-$(SCHEME)
ENGINE ?= vllm
PYTHON ?= python3
ENGINE_PYTHON ?= $(PYTHON)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: pipeline test lint wheel bench serve-check

pipeline: $(VENV)/.installed
	$(BIN)/fp8q quantize "$(MODEL)" --scheme "$(SCHEME)" --output "$(OUTPUT)" --overwrite
	$(BIN)/fp8q verify "$(OUTPUT)"

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 12 --dist worksteal $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel:
	PYTHON="$(PYTHON)" scripts/check_wheel.sh

bench: $(VENV)/.installed
	$(BIN)/python benchmarks/checkpoint.py $(ARGS)
	if nvidia-smi -L >/dev/null 2>&1; then $(BIN)/python benchmarks/kernel_speed.py; else echo "Kernels: not run, no GPU."; fi

serve-check: $(VENV)/.installed-dev
	$(BIN)/python -m scripts.serve_check --engine "$(ENGINE)" --python "$(ENGINE_PYTHON)" --model "$(MODEL)" $(ARGS)

$(VENV)/.installed: pyproject.toml
	PYTHON="$(PYTHON)" scripts/make_venv.sh "$(VENV)"
	$(BIN)/python -m pip install -q -e .
	$(BIN)/python -m compileall -q fp8q  # pip compiles every install but an editable one
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e ".[test,lint]"
	touch $@
