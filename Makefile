PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test quick gpu tools test-integrations test-systemd lint format records picture venv

demo: $(READY)
	$(BIN)/rigctl demo

quick: PICK = -m 'not slow and not gpu'
test quick: $(READY)
	$(BIN)/pytest -n 4 $(PICK)

# Everything that needs a real card. It changes none of the card's settings, and takes about eight minutes.
gpu: $(READY)
	$(BIN)/pytest -n 4 -m gpu tests/runtime
	RIGD_TEST_READ_ONLY=1 $(BIN)/pytest -s -m gpu tests/daemon/test_gpu.py # needs the card idle
	$(BIN)/python benchmarks/codec_cost.py
	$(BIN)/python benchmarks/observing_cost.py
	$(BIN)/python benchmarks/on_one_card.py
	$(BIN)/python benchmarks/sharded_on_one_card.py

# The tests that need these programs are skipped without them.
tools: $(READY)
	tests/install-tools $(VENV)

# In a venv of its own, since Horovod is built against one torch.
test-integrations:
	$(MAKE) venv VENV=$(VENV)-integrations
	tests/integrations/install $(VENV)-integrations
	$(VENV)-integrations/bin/pytest tests/integrations

test-systemd: $(READY)
	tests/guest/run $(BIN)/python

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

records: $(READY)
	$(BIN)/python tools/generate_records.py

picture: $(READY)
	$(BIN)/python benchmarks/picture.py docs/dashboard.png

venv: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
