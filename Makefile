# Every target creates .venv when it is missing. `make PYTHON=python3.12 ...` picks its interpreter.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-cluster test-gpu check-pins lint fuzz bench bench-quick bench-gpu

# Bytecode is written here because, under PYTHONDONTWRITEBYTECODE, every worker would compile it again.
install: .venv/.installed-dev
	@$(BIN)/python -m compileall -q ray_msched cost_models

demo: install
	$(BIN)/python -m experiments.demo

test: install
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal

test-cluster: install
	$(BIN)/python -m pytest tests_cluster

test-gpu: install
	$(BIN)/python -m pytest tests_gpu

check-pins: install
	.ci/check-pins

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: install
	$(BIN)/python -m tests.fuzz --programs 5000
	$(BIN)/python -m tests.fuzz --programs 5000 --sanitize
	$(BIN)/python -m tests.fuzz --programs 5000 --target sm_90
	$(BIN)/python -m tests.fuzz --programs 3000 --patterns --sanitize
	$(BIN)/python -m tests.fuzz --programs 1000 --patterns --target sm_90
	$(BIN)/python -m tests.fuzz --programs 2000 --sizes --sanitize
	$(BIN)/python -m tests.fuzz --programs 1000 --sizes --patterns --sanitize
	$(BIN)/python -m tests.fuzz --programs 1000 --sizes --target sm_90
	$(BIN)/python -m tests.pytorch.against_eager

bench: install .venv/.installed-bench
	$(BIN)/python -m experiments.bench --contestants tuned,untuned,torch,numpy,tvm,twentieth,equal
	$(BIN)/python -m experiments.bench.groups
	$(BIN)/python -m experiments.bench.sizes

bench-quick: install .venv/.installed-bench
	$(BIN)/python -m experiments.bench C2D SFM matmul:m=509,n=521,k=523 --seeds 1 --trials 64 --rounds 3 --contestants tuned,torch,numpy
	$(BIN)/python -m experiments.bench.groups --quick --seconds 10 --rounds 3

bench-gpu: install
	$(BIN)/python -m experiments.gpu_bench

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.installed-dev .venv/.installed-bench: .venv/.installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[$*]'
	@touch $@
