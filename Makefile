BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow lint benchmark

demo: .venv/base-installed
	$(BIN)/molpath demo molpath-demo

test: lint
	npm test
	$(BIN)/pytest --numprocesses 2 --dist worksteal --durations 10

test-slow: .venv/dev-installed node_modules/.package-lock.json
	$(BIN)/pytest -m slow --timeout 3600

lint: .venv/dev-installed node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy --num-workers 2
	npm run --silent lint

benchmark: .venv/dev-installed node_modules/.package-lock.json
	$(BIN)/python -m benchmarks $(ARGS)

node_modules/.package-lock.json: package-lock.json
	npm ci --no-audit --no-fund

.venv/base-installed: pyproject.toml constraints.txt .python-version
	@scripts/create_venv.sh
	$(INSTALL) --editable .
	touch $@

# staintools is the tests' outside truth for stains. It asks for opencv-python, which would
# overwrite the headless build, so it comes without its dependencies. So does dagster-postgres,
# which would downgrade Dagster.
.venv/dev-installed: .venv/base-installed
	$(INSTALL) --editable ".[dev,dask,edger]"
	$(INSTALL) --no-deps staintools spams-bin dagster-postgres psycopg2-binary
	touch $@
