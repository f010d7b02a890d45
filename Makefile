PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The version that the project is tested with; `make test TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
DEMO := resnet50 --layout NHWC --db .demo/find.db

.PHONY: demo test test-gpu test-install test-reported lint interface clean

$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/installed-test: $(VENV)/installed
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[test]'
	@touch $@

demo: $(VENV)/installed
	@printf '\n== The picks with no tuning, by WTI ==\n\n'
	$(BIN)/miopen-py find resnet50 --layout NHWC --db :memory:
	@printf '\n== Tuning ==\n\n'
	$(BIN)/miopen-py tune $(DEMO)
	@printf '\n== The tuned picks ==\n\n'
	$(BIN)/miopen-py find $(DEMO)
	@printf '\n== Running and checking every layer ==\n\n'
	$(BIN)/miopen-py run $(DEMO)

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# Installs the last commit as a wheel, an sdist and from git, then each extra, and runs them all.
test-install:
	PYTHON='$(PYTHON)' TORCH='$(TORCH)' tests/check_install.sh

# The reported convolutions at full size, wherever they fit in memory.
test-reported: $(VENV)/installed-test
	WHOLE_PROBLEMS=1 $(BIN)/pytest tests/solvers/cpu/test_reported.py

# Uses $(PYTHON) as it is, since a GPU machine brings its own build of PyTorch.
test-gpu:
	$(PYTHON) -m pytest -m gpu tests/solvers/gpu tests/miopen_py/commands tests/miopen_py/torch tests/miopen_py/embedding

# Adds new public names, flags and JSON fields to the list that every later release must keep.
interface: $(VENV)/installed-test
	RECORD_INTERFACE=1 $(BIN)/pytest tests/promises/test_interface.py

clean:
	rm -rf $(VENV) .demo
