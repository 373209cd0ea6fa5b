# Each target sets up what it needs in .venv, so any of them works in a fresh clone.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo course docs test test-slow test-deep test-mutants test-gpu sanitize lint

demo: .venv/installed-base
	$(BIN)/kvflash demo

# An editor needs ipykernel to run a lesson cell by cell.
course: .venv/installed-tutorials .venv/installed-ptx
	$(BIN)/pip install --quiet ipykernel
	@echo "Begin with: $(BIN)/python tutorials/start/01_words_in_words_out.py"

# The manual and the executed lessons, in build/site.
docs: .venv/installed-docs .venv/installed-ptx
	$(BIN)/python docs/build_site.py

# No GPU, no download and no PyTorch.
test: .venv/installed-test
	$(BIN)/pytest -n 2 --dist worksteal

# The rest of what runs without a GPU: real models, PyTorch as an oracle, more families and more kernel cases.
test-slow: .venv/installed-test .venv/installed-peers .venv/installed-docs .venv/installed-clients
	$(BIN)/pytest -n 2 --dist worksteal -m "(slow or real_model) and not gpu"

# Every property, with random draws. Give SEED to repeat a run.
MINUTES ?= 30
test-deep: .venv/installed-test
	$(BIN)/python tests/deep.py --minutes $(MINUTES) $(if $(SEED),--seed $(SEED))

# Do the properties notice small changes to refimpl/paging? The settings are in pyproject.toml.
test-mutants: .venv/installed-test .venv/installed-mutants
	$(BIN)/mutmut run --max-children 2
	$(BIN)/mutmut results

# CUDA=cu12 for CUDA 12.
CUDA ?= cu13
test-gpu: .venv/installed-test .venv/installed-$(CUDA)
	$(BIN)/pytest -n 4 -m gpu

# Needs compute-sanitizer, from the CUDA toolkit. Left out: cuda.bindings asking the driver for functions that it
# lacks, and the insides of cuBLAS, where racecheck reports hazards, or on a quantised MLP's 16-bit product crashes.
SANITIZER := compute-sanitizer --error-exitcode 1 --report-api-errors no --kernel-name-exclude kns=nvjet --tool
sanitize: .venv/installed-test .venv/installed-$(CUDA)
	$(SANITIZER) memcheck $(BIN)/python tests/kernels/sanitize.py
	$(SANITIZER) racecheck $(BIN)/python tests/kernels/sanitize.py '^(?!.*real|gated_mlp-(quantised|fused-97))'

lint: .venv/installed-lint .venv/installed-serve
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# $(call check-python,PYTHON,CURE). Even Python 2 must be able to read it.
check-python = $(1) -c 'import sys; v = sys.version_info[:2]; sys.exit("kvflash needs Python 3.11 or later, and $(1) is %d.%d; $(2)" % v if v < (3, 11) else 0)'

$(BIN)/pip:
	@$(call check-python,$(PYTHON),name a newer one: make $(MAKECMDGOALS) PYTHON=python3.12)
	$(PYTHON) -m venv .venv

extras-base :=
extras-test := [test,ptx,tutorials,serve]
.PRECIOUS: .venv/installed-%
.venv/installed-%: pyproject.toml | $(BIN)/pip
	@$(call check-python,$(BIN)/python,remove .venv and try again)
	$(BIN)/pip install --quiet --editable ".$(if $(filter base test,$*),$(extras-$*),[$*])"
	@touch $@
