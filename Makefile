BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-slow test-llama lint bench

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
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow and not llama"

test-slow: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

test-llama: $(READY)
	$(BIN)/pytest -q -m llama tests/agents/test_llama.py

bench: $(READY)
	$(BIN)/python -m benchmarks.speed
