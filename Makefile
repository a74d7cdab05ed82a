PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint java

demo: .venv/engine.installed
	$(BIN)/boxaudit demo

test: java .venv/dev.installed
	$(BIN)/pytest

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

java:
	@"$${JAVA_HOME:+$$JAVA_HOME/bin/}java" -version >/dev/null 2>&1 || { \
	  echo "The tests run a real TorchServe, which needs Java 17 or later."; \
	  echo "On Debian or Ubuntu: apt-get install openjdk-17-jre-headless"; exit 1; } >&2

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[$*]'
	touch $@
