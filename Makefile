# Every target builds .venv first, with the tested versions in constraints.txt.
PYTHON ?= python
BIN := .venv/bin

.PHONY: install snakemake demo test lint docs reference stubs chaos policy figures

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt setup.py $(wildcard platform/*/*.pyx policies/*/*.pyx policies/*/*.pxd)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@# timm asks for torchvision, which does not import beside every CPU build of torch. Duetto needs none of it.
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps timm
	$(BIN)/python -m compileall -q duetto platform actors policies
	touch $@

# A slow test runs Snakemake, whose requirements conflict with constraints.txt.
snakemake: .venv/snakemake/.installed

.venv/snakemake/.installed: tests/slurm/snakemake.txt
	$(PYTHON) -m venv .venv/snakemake
	.venv/snakemake/bin/pip install --quiet --no-deps --requirement $<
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

docs: install
	$(BIN)/mkdocs build

reference: install
	$(BIN)/python -m tests.docs.public_surface
	$(BIN)/python -m tests.docs.reference

# Messages from this old release load on every protobuf since 5. It needs an environment of its own.
stubs:
	$(PYTHON) -m venv .venv/protoc
	.venv/protoc/bin/pip install --quiet grpcio-tools==1.62.3 mypy-protobuf==3.6.0 "setuptools<81"
	PATH="$(CURDIR)/.venv/protoc/bin:$$PATH" python -m grpc_tools.protoc -I platform/api platform/api/*.proto \
		--python_out=platform/api/generated --mypy_out=platform/api/generated

chaos: install
	$(BIN)/python -m benchmarks.chaos

# Trains the dual agents from random weights. The result is $(TRAINING)/polish/last.safetensors.
SEED ?= 0
TRAINING ?= outputs/policy-$(SEED)

policy: $(TRAINING)/polish/last.safetensors

$(TRAINING)/polish/last.safetensors: | install
	$(BIN)/duetto train task=general seed=$(SEED) hydra.run.dir=$(TRAINING)/ppo
	$(BIN)/duetto train task=polish seed=$(SEED) start_from=$(TRAINING)/ppo/last.safetensors hydra.run.dir=$(TRAINING)/polish

FIGURES := baselines decision_time packing simulator_speed backlog queue_speed slurm_commands resuming faults durability chaos reading \
	report_picture workflow_schedules workflow_belief pipeline_speed pipeline_plans pipeline_cpu colocation_mapping colocation_serving
RESULTS := $(TRAINING)/results.json
AGENTS := $(BIN)/python -m benchmarks.agents --results $(RESULTS)

figures: install policy
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[bench]"
	for name in $(FIGURES); do echo "== $$name"; $(BIN)/python -m benchmarks.$$name || exit; done
	rm -f $(RESULTS)
	$(AGENTS) dual market priced
	$(AGENTS) dual market srpt las planner --families 'resume*' --every 4
	$(AGENTS) dual priced planner sjf fifo --families 'known*' --every 4
	$(BIN)/python -m benchmarks.plots $(TRAINING) $(RESULTS)
