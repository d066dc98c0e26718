# Needs Python 3.11 or 3.12. To name one: make PYTHON=/path/to/python3.12 ...
SUPPORTED := import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))
PYTHON ?= $(shell for p in python3 python3.12 python3.11 python; do $$p -c '$(SUPPORTED)' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist worksteal
READY := .venv/.installed
PEERS := .venv-peers/.installed
FORMERS := .venv-paddleformers/.installed
KEEP_GPU_BUILD := .venv/without-cpu-paddle.txt

.PHONY: setup gpu lab demo test test-long test-exhaustive lint docs benchmark lock

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "Python 3.11 or 3.12 is needed: PaddleNLP does not install on others."; exit 1; }
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -c constraints.txt -e '.[dev]' \
		$(addprefix --overrides ,$(wildcard $(KEEP_GPU_BUILD)))
	$(BIN)/workbench doctor --compile
	touch $@

# The two builds of Paddle write the same files. The override keeps a later `make` from putting the CPU's back.
gpu: $(READY)
	@test -n "$(INDEX)" || { echo "Name the index that Paddle's install page gives for your CUDA: make gpu INDEX=..."; exit 1; }
	$(BIN)/python -m pip install --quiet --dry-run --no-deps 'paddlepaddle-gpu==3.3.*' -i "$(INDEX)"
	$(BIN)/python -m pip uninstall --quiet -y paddlepaddle paddlepaddle-gpu
	$(BIN)/python -m pip install --quiet 'paddlepaddle-gpu==3.3.*' -i "$(INDEX)"
	echo "paddlepaddle; sys_platform == 'never'" > $(KEEP_GPU_BUILD)
	$(BIN)/workbench doctor --gpu

lab: $(READY)
	$(BIN)/workbench lab

demo: $(READY)
	$(BIN)/workbench ablate --set ranks=2 --set link=500Mbit/s+50us --set model_overrides.num_experts_per_tok=1 \
		--set max_steps=4 --vary dispatch=allgather,alltoallv --vary fused=true,false --report report.html

test: $(READY)
	$(PYTEST)

# Downloads two models (3 GB), and needs Chromium on the PATH. Network namespaces need root.
test-long: $(READY) $(PEERS) $(FORMERS)
	$(PYTEST) -m '(models or browser or slow or peers) and not exhaustive'

# The rest of the matrices that CI samples. Run it after a change to the engine or the forecast.
test-exhaustive: $(READY)
	$(PYTEST) -m exhaustive

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python docs/tables.py

# TRL needs a NumPy that PaddleNLP forbids, so the peers get an environment of their own.
$(PEERS): benchmarks/peers.txt | $(READY)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-peers
	$(BIN)/uv pip install --quiet --python .venv-peers/bin/python -r benchmarks/peers.txt
	touch $@

# PaddleFormers needs an aistudio-sdk that PaddleNLP cannot import with. The list is whole, and only for its parser.
$(FORMERS): tests/interop/paddleformers.txt | $(READY)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-paddleformers
	$(BIN)/uv pip sync --quiet --python .venv-paddleformers/bin/python tests/interop/paddleformers.txt
	touch $@

benchmark: $(READY) $(PEERS)
	@test -n "$(DATA)" || { echo "Name the benchmark's pairs: make benchmark DATA=hh_bench_32.jsonl"; exit 1; }
	$(BIN)/python benchmarks/step_against_peers.py "$(DATA)"

lock: $(READY)
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate pyproject.toml -o constraints.txt
