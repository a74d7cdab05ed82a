PYTHON ?= python3
BIN := .venv/bin

# Tests against large outside programs, each installed into an environment of its own: `make test WITH=fiftyone`,
# or `make test-fiftyone` for that one alone. MongoDB and Kubernetes need micromamba.
NEEDS.label-studio := label-studio
NEEDS.fiftyone := fiftyone mongodb
NEEDS.kubernetes := kubernetes
OUTSIDE := $(foreach one,$(WITH),$(NEEDS.$(one)))
TESTS := tests/test_*.py

.PHONY: demo test lint programs

demo: .venv/engine.installed
	$(BIN)/boxaudit demo

test: programs .venv/dev.installed $(OUTSIDE:%=.venv/%/installed)
	for one in $(OUTSIDE); do PATH="$$PATH:$(CURDIR)/.venv/$$one/bin"; done; \
	$(BIN)/pytest $(TESTS) $(subst -,_,$(WITH:%=tests/on_request/test_%.py))

test-%:
	$(MAKE) test WITH=$* TESTS=

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests run a real TorchServe and a real Chromium, and MMDetection's OpenCV needs libGL and glib.
# On Debian, this installs what is lacking.
programs:
	@lacking=; \
	"$${JAVA_HOME:+$$JAVA_HOME/bin/}java" -version >/dev/null 2>&1 || lacking=" openjdk-17-jre-headless"; \
	command -v chromium >/dev/null || command -v chromium-browser >/dev/null || command -v google-chrome >/dev/null \
	  || lacking="$$lacking chromium"; \
	[ "$$(uname)" != Linux ] || $(PYTHON) -c 'from ctypes import CDLL; CDLL("libGL.so.1"); CDLL("libglib-2.0.so.0")' \
	  2>/dev/null || lacking="$$lacking libgl1 libglib2.0-0"; \
	[ -n "$$lacking" ] || exit 0; \
	echo "The tests need these, which are not installed:$$lacking" >&2; \
	sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); \
	$$sudo apt-get update && $$sudo apt-get install -y --no-install-recommends $$lacking

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[$*]'
	touch $@

PACKAGES.label-studio := label-studio==1.23.2
PACKAGES.fiftyone := fiftyone --editable .
.venv/label-studio/installed .venv/fiftyone/installed: .venv/%/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install $(PACKAGES.$*)
	touch $@

PACKAGES.mongodb := mongodb
PACKAGES.kubernetes := kubernetes-server kubernetes-client etcd
.venv/mongodb/installed .venv/kubernetes/installed: .venv/%/installed:
	micromamba create --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge $(PACKAGES.$*)
	touch $@
