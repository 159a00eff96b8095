BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-slow lint bench

$(READY): pyproject.toml constraints.txt scripts/setup_venv.sh
	@sh scripts/setup_venv.sh
	@touch $@

demo: $(READY)
	$(BIN)/max-evol port examples/block_sparse_attention.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

bench: $(READY)
	$(BIN)/python -m benchmarks.speed
