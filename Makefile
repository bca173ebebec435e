PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test lint docs figures check-wheel gpu

demo: $(READY)
	$(BIN)/python docs/examples/demo.py out/demo

test: $(READY)
	$(BIN)/python -m pytest -q --numprocesses 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The site, in out/site. Any warning, such as a broken link, fails it.
# Its search needs a server: python3 -m http.server --bind 127.0.0.1 --directory out/site
docs: .venv/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build --strict

check-wheel: $(READY)
	$(BIN)/python .ci/check_install.py

# make gpu [DEVICE=cpu] [PARTS="paper flow"]; docs/benchmarks.md describes it. It installs nothing, and
# takes the PYTHON that is given, or else that of .venv if there is one.
DEVICE ?= cuda
GPU_PYTHON := $(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON))
gpu:
	PYTHONPATH=".$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON) benchmarks/gpu.py $(PARTS) --device $(DEVICE)

# make figures DATA=folder [PARTS="flow pictures"]; docs/benchmarks.md describes it.
figures: .venv/.benchmarks
	$(BIN)/python benchmarks/figures.py $(PARTS) $(if $(DATA),--data "$(DATA)")

.venv/.benchmarks .venv/.docs: .venv/.%: $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
