BIN := .venv/bin
READY := .venv/.ready
EVAL := MAX_EVOL_HOME=build/home MAX_EVOL_EMBEDDER=none MAX_EVOL_TOKENIZER=none $(BIN)/max-evol eval

.PHONY: demo test test-slow test-llama eval lint bench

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
	@sh scripts/setup_programs.sh
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

test-llama: $(READY)
	$(BIN)/pytest -q -m llama tests/agents/test_llama.py

# The offline suites: whole where they are quick, and a sample where each case starts workers.
eval: $(READY)
	@rm -rf build/parts build/agents
	$(EVAL) doom-loops retrieval --out build/parts --baseline tests/evals/parts.json
	$(EVAL) verifier debugging traps --model scripted --model none --jobs 2 \
		--only softmax-good-masked --only softmax-bad-edge-overrun --only mask-without-other \
		--only neg_div_mod@gpu-triton --out build/agents --baseline tests/evals/agents.json

bench: $(READY)
	$(BIN)/python -m benchmarks.speed
