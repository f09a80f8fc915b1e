PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
UV_VERSION := 0.13.15
export NO_GCE_CHECK := true

.PHONY: install demo test test-slow test-model test-bigquery check check-all upgrade manual examples real-input
.PHONY: chaos chaos-long bench bench-release bench-long docs lint lock

install: .venv/installed

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv==$(UV_VERSION)

.venv/installed: requirements/dev.lock pyproject.toml | $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode --require-hashes -r requirements/dev.lock
	$(UV) pip install --quiet --python $(BIN)/python --no-deps --editable .
	$(BIN)/python -m compileall -q models tasks workers projections_pytest celeryconfig.py projections_cli.py projections_client.py
	touch $@

demo: install
	$(BIN)/projections demo

test: install
	$(BIN)/pytest -q --numprocesses 3 --dist loadfile -m "not slow"

# The generator of TypeScript clients and the compiler. Without npm, Node.js comes from conda-forge.
TYPESCRIPT := build/typescript

$(TYPESCRIPT)/installed: tests/workers/http/clients/package.json | install
	command -v npm >/dev/null || $(BIN)/python workers/local/stack/fetch.py "nodejs=22" build/node
	mkdir -p $(TYPESCRIPT) && cp $< $(TYPESCRIPT)
	PATH="$$PATH:$(CURDIR)/build/node/bin" npm install --prefix $(TYPESCRIPT) --loglevel error --no-audit --no-fund --no-package-lock --ignore-scripts
	touch $@

test-slow: install $(TYPESCRIPT)/installed
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile -m slow

# What .ci/run runs after `demo` and `test`. The longest come first, since they run side by side.
check: test-slow real-input upgrade manual examples lint

# These seldom find anything, so a change need not wait for them.
check-all: install
	.ci/run
	.ci/packaging
	.ci/lowest
	.ci/deploy
	$(MAKE) chaos
	$(BIN)/python -m benchmarks throughput latency pubsub --events 20000 --rounds 1

upgrade examples real-input: install
	.ci/$@

manual: install
	PYTHONPATH=. $(BIN)/python .ci/manual.py

docs: install
	$(BIN)/python -m docs.generate

MODEL_SEEDS ?= 1-300

test-model: install
	MODEL_SEEDS=$(MODEL_SEEDS) $(BIN)/pytest -q -s tests/together/test_together.py

# The emulator is large and has dependencies of its own. It would download DuckDB's spatial extension if it lacked it.
EMULATOR := build/bqemulator

$(EMULATOR)/installed: | $(UV)
	$(UV) venv --quiet --clear --python $(BIN)/python $(EMULATOR)
	$(UV) pip install --quiet --python $(EMULATOR)/bin/python bqemulator==1.4.0 numpy duckdb==1.5.5 duckdb-extension-spatial==1.5.5
	HOME="$(CURDIR)/$(EMULATOR)" $(EMULATOR)/bin/python -c 'import duckdb, sys; duckdb.install_extension(sys.argv[1])' \
		$(EMULATOR)/lib/*/site-packages/duckdb_extension_spatial/extensions/*/spatial.duckdb_extension
	touch $@

test-bigquery: install $(EMULATOR)/installed
	$(BIN)/pytest -q tests/tasks/bigquery/against_bigquery.py

chaos: install
	$(BIN)/python -m chaos

chaos-long: install
	$(BIN)/python -m chaos --faults 200 --events 1000000

bench: install
	$(BIN)/python -m benchmarks throughput pubsub latency commands

bench-release: install
	$(BIN)/python -m benchmarks.release
	$(BIN)/python -m benchmarks.release long

bench-long: install
	$(BIN)/python -m benchmarks inbox corrections erasure fairness rollups derived reactions live-rows sync groups archive tuning appends cache fleet scale soak
	$(BIN)/python -m benchmarks.reads
	$(BIN)/python -m benchmarks.bigquery

BIOME := build/biome/bin/biome

$(BIOME): | install
	$(BIN)/python workers/local/stack/fetch.py "biome=2.4" build/biome

lint: install $(BIOME)
	$(BIOME) ci --error-on-warnings
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

LOCK := $(UV) pip compile --quiet --universal --python-version 3.11 --generate-hashes --custom-compile-command "make lock" pyproject.toml

lock: | $(UV)
	$(LOCK) --group dev --output-file requirements/dev.lock
	$(LOCK) --extra otel --constraint requirements/dev.lock --no-annotate --output-file requirements/runtime.lock
