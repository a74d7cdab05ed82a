PYTHON ?= python3
BIN := .venv/bin

# The tests in tests/external run against large outside programs, each in an environment of its own below .venv.
# `make test WITH="fiftyone kubernetes"` adds those to the other tests, and `make test-fiftyone` runs one alone.
NEEDS.label-studio := label-studio
NEEDS.fiftyone := fiftyone mongodb
NEEDS.kubernetes := kubernetes
ENVIRONMENTS := $(foreach tool,$(WITH),$(NEEDS.$(tool)))
EXTERNAL_TESTS := $(subst -,_,$(WITH:%=tests/external/test_%.py))
TESTS := tests/test_*.py

.PHONY: demo test lint environments demo-packages test-packages

demo: .venv/engine.installed
	$(BIN)/boxaudit demo

test: test-packages environments
	for name in $(ENVIRONMENTS); do PATH="$$PATH:$(CURDIR)/.venv/$$name/bin"; done; \
	$(BIN)/pytest $(TESTS) $(EXTERNAL_TESTS)

test-%:
	$(MAKE) test WITH=$* TESTS=

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

environments: .venv/dev.installed $(ENVIRONMENTS:%=.venv/%/installed)

# From Debian. The second waits for the first, since only one apt-get can run at a time.

demo-packages:
	@PYTHON="$(PYTHON)" bash .ci/install-system-packages demo

test-packages: demo-packages
	@PYTHON="$(PYTHON)" bash .ci/install-system-packages test

# From PyPI.

$(BIN)/pip: | demo-packages
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[$*]'
	touch $@

PACKAGES.label-studio := label-studio==1.23.2
PACKAGES.fiftyone := 'fiftyone==1.22.*' --editable .
PACKAGES.rattler := 'py-rattler==0.30.*'
.venv/label-studio/installed .venv/fiftyone/installed .venv/rattler/installed: .venv/%/installed: | demo-packages
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install $(PACKAGES.$*)
	touch $@

# FiftyOne's environment holds the thin client, so it follows the client's dependencies.
.venv/fiftyone/installed: pyproject.toml

# From conda-forge.

PACKAGES.mongodb := mongodb
PACKAGES.kubernetes := kubernetes-server kubernetes-client etcd
.venv/mongodb/installed .venv/kubernetes/installed: .venv/%/installed: | .venv/rattler/installed
	.venv/rattler/bin/python .ci/install_conda_packages.py "$(CURDIR)/$(@D)" $(PACKAGES.$*)
	touch $@
