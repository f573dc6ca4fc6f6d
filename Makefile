# Every target builds .venv first, with the tested versions in constraints.txt.
PYTHON ?= python
BIN := .venv/bin

.PHONY: install demo test lint chaos figures

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt setup.py $(wildcard policies/*/*.pyx policies/*/*.pxd)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@# timm asks for torchvision, which does not import beside every CPU build of torch. Duetto needs none of it.
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps timm
	$(BIN)/python -m compileall -q duetto platform actors policies
	touch $@

demo: install
	$(BIN)/duetto demo

# Many tests mostly wait for a service, so three processes keep two cores busy.
# Idle OpenMP threads spin, so each process has one.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: install
	$(BIN)/python -m benchmarks.chaos

FIGURES := baselines agents decision_time packing simulator_speed backlog queue_speed resuming faults durability chaos reading \
	report_picture workflow_schedules workflow_belief pipeline_speed pipeline_plans pipeline_cpu colocation_mapping colocation_cpu

figures: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[bench]"
	for name in $(FIGURES); do echo "== $$name"; $(BIN)/python -m benchmarks.$$name || exit; done
