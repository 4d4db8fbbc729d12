# PYTHON builds .venv; by default, make finds an interpreter of the version in .python-version.
# EXTRA=cpu or EXTRA=gpu overrides the choice of ONNX Runtime.
# ARGS goes to the command, as in: make serve ARGS="model.onnx --port 9000"
VENV ?= .venv
BIN := $(VENV)/bin
RUN_MODULE := python=$$(scripts/find-python "$(PYTHON)") && "$$python" -m
INSTALL := $(RUN_MODULE) scripts.install $(VENV) $(EXTRA)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

export ORT_DISABLE_TELEMETRY := 1
# uv compiles no bytecode, so without a cache every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve install lint test test-slow test-full bench gpu-check constraints

serve:
	@$(INSTALL)
	$(BIN)/peakbox serve $(ARGS)

install:
	@$(INSTALL) --dev

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test: install
	$(PYTEST) -m "not slow and not heavy" $(ARGS)

test-slow: install
	$(PYTEST) -m "slow and not heavy" --fail-on-skip $(ARGS)

test-full: install
	$(BIN)/pytest $(ARGS)

bench: install
	$(BIN)/python -m benchmarks.bench $(ARGS)

# Installs nothing, so it needs no network. With no .venv, it uses PYTHON and this checkout.
gpu-check:
	PYTHONPATH=service:models:export$${PYTHONPATH:+:$$PYTHONPATH} \
		$(or $(wildcard $(BIN)/python),$(PYTHON),python3) -m benchmarks.gpu_check $(ARGS)

constraints:
	@$(RUN_MODULE) scripts.pin $(VENV)
