PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint programs test-label-studio test-fiftyone test-kubernetes

demo: .venv/engine.installed
	$(BIN)/boxaudit demo

test: programs .venv/dev.installed
	$(BIN)/pytest

# Each of these installs large programs into an environment of its own. The last two need micromamba.
test-label-studio: programs .venv/dev.installed .venv/label-studio/installed
	PATH="$$PATH:$(CURDIR)/.venv/label-studio/bin" $(BIN)/pytest tests/on_request/test_label_studio.py

test-fiftyone: .venv/dev.installed .venv/fiftyone/installed .venv/mongodb/installed
	PATH="$$PATH:$(CURDIR)/.venv/fiftyone/bin:$(CURDIR)/.venv/mongodb/bin" $(BIN)/pytest tests/on_request/test_fiftyone.py

test-kubernetes: .venv/dev.installed .venv/kubernetes/installed
	PATH="$(CURDIR)/.venv/kubernetes/bin:$$PATH" $(BIN)/pytest tests/on_request/test_kubernetes.py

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
