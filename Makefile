PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# Tests start hundreds of processes, each of which would otherwise compile rlexp anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test bench bench-memory bench-overlap bench-survey bench-transport gpu-check lint install

# tp_size 2 needs two GPUs, and both jobs must run on the same kind of device.
run: $(INSTALLED)
	@$(BIN)/rlexp +sweeps=tp_size $$($(BIN)/python -c \
		'import torch; print("cluster.device=cpu" * (torch.cuda.device_count() < 2))') $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest -n 2 -m 'not slow' $(ARGS)

bench: $(INSTALLED)
	@$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	@$(BIN)/python -m benchmarks $(ARGS)

bench-memory: $(INSTALLED)
	@$(BIN)/python -m benchmarks.memory $(ARGS)

bench-overlap: $(INSTALLED)
	@$(BIN)/python -m benchmarks.overlap $(ARGS)

bench-survey: $(INSTALLED)
	@$(BIN)/python -m benchmarks.survey $(ARGS)

bench-transport: $(INSTALLED)
	@$(BIN)/python -m benchmarks.transport $(ARGS)

gpu-check: $(INSTALLED)
	@$(BIN)/python -m benchmarks.gpu_check $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 14) else \
		"rlexp needs Python 3.11 to 3.13. Name one with: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,clients]'
	touch $@
