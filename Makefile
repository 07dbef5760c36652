PYTHON ?= python3
BIN := .venv/bin
OLDEST_RAY := 2.59.0
USES_OF_RAY = tests/launch/test_ray_private.py tests/launch/test_local_cluster.py tests/launch/test_autoscaling.py \
	tests/remote/test_jobs_api.py tests/remote/test_remote.py tests/sweep/test_population.py tests/data/test_tokenizing.py

.PHONY: demo test test-quick test-long test-combinations test-families test-gpu test-gpu-on-gloo test-machines test-oldest-ray test-smollm lint docs families picture bench bench-all chaos

demo: .venv/.installed
	$(BIN)/raytrain submit experiments/quickstart.yaml

test: .venv/.installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

test-quick: .venv/.installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests/config tests/data tests/planner/test_planning.py \
		tests/runs/test_runs.py tests/cli/test_run_commands.py tests/engine/test_schedules.py tests/verification/test_verify.py $(ARGS)

# By default the files with the fewest tests come last, and those are Ray's, the slowest.
test-long: .venv/.installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m long $(ARGS)

test-combinations: .venv/.installed
	$(BIN)/pytest -m '' tests/combinations $(ARGS)

test-families: .venv/.installed
	$(BIN)/pytest --numprocesses 2 -m '' tests/families $(ARGS)

test-gpu: .venv/.installed
	$(BIN)/pytest -m gpu --require-gpus 2 $(ARGS)

test-gpu-on-gloo: .venv/.installed
	$(BIN)/pytest -m 'not gpu' tests/parallel/test_nccl.py $(ARGS)

test-machines: .venv/.installed
	$(BIN)/pytest -m machines tests/launch/test_machines.py $(ARGS)

test-oldest-ray: .venv/ray-$(OLDEST_RAY)
	PYTHONPATH="$(CURDIR)/$<" $(BIN)/pytest -m '' $(USES_OF_RAY) $(ARGS)

test-smollm: .venv/.installed
	CI=true $(BIN)/pytest -m smollm tests/models/test_pretrained.py $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed
	$(BIN)/raytrain schema --markdown > docs/keys.md
	$(BIN)/python -m tests.combinations.table

families: .venv/.installed
	$(BIN)/python -m tests.families.table $(ARGS)

picture: .venv/.installed
	$(BIN)/python -m benchmarks.picture

bench: .venv/.installed
	$(BIN)/python -m benchmarks.throughput $(ARGS)
	$(BIN)/python -m benchmarks.report

bench-all: bench
	$(BIN)/python -m benchmarks.dropout
	$(BIN)/python -m benchmarks.fine_tuning
	$(BIN)/python -m benchmarks.post_training
	$(BIN)/python -m benchmarks.first_step
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.large_models
	$(BIN)/python -m benchmarks.estimates
	$(BIN)/python -m benchmarks.auto_layout
	$(BIN)/python -m benchmarks.saving
	$(BIN)/python -m benchmarks.resuming
	$(BIN)/python -m benchmarks.sweep
	$(BIN)/python -m benchmarks.preparing
	$(BIN)/python -m benchmarks.streaming

chaos: .venv/.installed
	$(BIN)/python -m benchmarks.chaos
	$(BIN)/python -m benchmarks.chaos --change-layout

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv/ray-%: .venv/.installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $@ ray==$*
