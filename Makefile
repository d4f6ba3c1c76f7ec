PYTHON ?= python3
BIN := .venv/bin
RUN ?= runs/demo
# Empty, it is the lower bound. On Linux that is a CUDA build of several gigabytes.
LOWEST_TORCH ?=

.PHONY: install test test-lowest lint run bench-install check-lerobot

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

bench-install: install
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev,bench]"

test: install
	$(BIN)/python -m pytest -n 2

# The tests, with each dependency at its lower bound in pyproject.toml.
test-lowest:
	test -d .venv-lowest || $(PYTHON) -m venv .venv-lowest
	$(PYTHON) .ci/lowest.py $(if $(LOWEST_TORCH),torch==$(LOWEST_TORCH)) > .venv-lowest/constraints.txt
	.venv-lowest/bin/python -m pip install --quiet --constraint .venv-lowest/constraints.txt --editable ".[dev]"
	.venv-lowest/bin/python -m pytest -n 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# LeRobot caps torch's version, so it gets an environment of its own. It takes several gigabytes.
check-lerobot: install
	test -d .venv-lerobot || (python3.12 -m venv .venv-lerobot && .venv-lerobot/bin/pip install 'lerobot[dataset]==0.6.1')
	$(BIN)/python benchmarks/data.py interop --lerobot-python .venv-lerobot/bin/python

# From logs to a tested policy. It replaces what an earlier `make run` left in $(RUN).
run: install
	$(BIN)/lightning-sac collect $(RUN)/logs --env Pendulum-v1 --episodes 150 --overwrite
	$(BIN)/lightning-sac partition $(RUN)/logs $(RUN)/splits --clients 4 --skew size --alpha 5 --overwrite
	$(BIN)/lightning-sac fit --data.dataset $(RUN)/logs --data.index_dir $(RUN)/splits \
		--data.eval_env Pendulum-v1 --trainer.max_steps 5000 --trainer.default_root_dir $(RUN)
	$(BIN)/lightning-sac test --ckpt_path last --trainer.default_root_dir $(RUN)
