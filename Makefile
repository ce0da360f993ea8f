PYTHON ?= python3
# VENV=none installs nothing and uses the active environment as it is. The Docker images set it.
VENV ?= .venv

ifeq ($(VENV),none)
RUN_PYTHON := $(PYTHON)
CLI := $(PYTHON) -m fp8_distopt
# Subprocesses must import this checkout too, not a copy that the environment holds.
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
else
BIN := $(VENV)/bin/
RUN_PYTHON := $(BIN)python
CLI := $(BIN)fp8-distopt
INSTALLED := $(VENV)/.installed
DEV_INSTALLED := $(VENV)/.dev-installed
endif

PYTEST = $(RUN_PYTHON) -m pytest --junitxml=reports/$@.xml -o junit_suite_name=$@
TEST_WORKERS ?= 2
IN_PARALLEL = -n $(TEST_WORKERS) --dist worksteal

.PHONY: demo doctor bench test test-slow test-cpu test-integration test-gpu test-megatron test-xla lint lint-ci lint-dockerfile lint-jenkinsfile

demo: $(INSTALLED)
	$(CLI) train --max-nproc 2 --out runs/demo

doctor: $(INSTALLED)
	$(CLI) doctor

bench: $(INSTALLED)
	$(CLI) bench

test: $(DEV_INSTALLED)
	$(PYTEST) $(IN_PARALLEL) -m 'not slow' $(PYTEST_ARGS)

test-slow: $(DEV_INSTALLED)
	$(PYTEST) $(IN_PARALLEL) -m slow $(PYTEST_ARGS)

# Each test of `make test` belongs to exactly one of these three.
test-cpu: $(DEV_INSTALLED)
	$(PYTEST) $(IN_PARALLEL) -m 'not slow and not gpu and not integration' $(PYTEST_ARGS)

test-integration: $(DEV_INSTALLED)
	$(PYTEST) $(IN_PARALLEL) -m 'not slow and not gpu and integration' $(PYTEST_ARGS)

test-gpu: $(DEV_INSTALLED)
	$(PYTEST) -m gpu $(PYTEST_ARGS)

# The newest megatron-core, and Megatron's own training loop, need Python 3.12, so they have their own environment.
MEGATRON_VENV ?= .venv-megatron
MEGATRON_PYTHON ?= $(shell .ci/find_python $(PYTHON))
NEWEST_MEGATRON := 0.21.0
NEWEST_TE := 2.21.0
BRIDGE_TRANSFORMERS := 5.12.1
# Only Megatron's own Muon needs it, and the tests compare with that.
EMERGING_OPTIMIZERS := 0.3.0
MEGATRON_TESTS ?= tests/megatron_lm tests/integrations/megatron tests/integrations/te tests/pretrain/nemo/test_*.py
# These need NeMo's own files, which are not in the repository.
NEMO_FILES := 'tests/pretrain/nemo/test_training.py::test_a_shrunk_config_learns[nemo-'
# `test` and `test-slow` run these costly cases, and tests/megatron_lm has the same runners on the newest release.
RECORDED_JOBS := tests/integrations/megatron/test_graphs.py::test_replays_equal_eager_steps

test-megatron: $(MEGATRON_VENV)/.installed
	FP8_DISTOPT_TEST_TE=$(NEWEST_TE) FP8_DISTOPT_FORBID_SKIPS=1 $(MEGATRON_VENV)/bin/python -m pytest \
		--junitxml=reports/$@.xml -o junit_suite_name=$@ $(IN_PARALLEL) -m 'not gpu and not slow' \
		--deselect $(NEMO_FILES) --deselect $(RECORDED_JOBS) $(MEGATRON_TESTS) $(PYTEST_ARGS)

$(MEGATRON_VENV)/.installed: Makefile pyproject.toml constraints.txt $(wildcard .ci/install_*.py)
	$(or $(MEGATRON_PYTHON),$(error Install Python 3.12 or later, or set MEGATRON_PYTHON)) -m venv $(MEGATRON_VENV)
	grep -v -e '^megatron-core' -e '^transformers' constraints.txt > $(MEGATRON_VENV)/constraints.txt
	$(MEGATRON_VENV)/bin/python -m pip install --quiet -c $(MEGATRON_VENV)/constraints.txt -e '.[megatron,triton]' \
		megatron-core==$(NEWEST_MEGATRON) transformers==$(BRIDGE_TRANSFORMERS) \
		emerging-optimizers==$(EMERGING_OPTIMIZERS) hypothesis onnx onnxscript pytest pytest-timeout pytest-xdist sentencepiece
	$(MEGATRON_VENV)/bin/python .ci/install_transformer_engine.py $(NEWEST_TE)
	$(MEGATRON_VENV)/bin/python .ci/install_megatron_bridge.py
	touch $@

# torch_xla needs an older torch and 7 GB, so it has an environment of its own.
XLA_VENV ?= .venv-xla

test-xla: $(XLA_VENV)/.installed
	$(XLA_VENV)/bin/python -m pytest --junitxml=reports/$@.xml -o junit_suite_name=$@ tests/xla $(PYTEST_ARGS)

$(XLA_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(XLA_VENV)
	$(XLA_VENV)/bin/python -m pip install --quiet -e '.[xla]' 'torch_xla==2.9.0' pytest pytest-timeout
	touch $@

lint: $(DEV_INSTALLED)
	$(BIN)ruff check .
	$(BIN)ruff format --check .
	$(BIN)mypy
	$(BIN)lint-imports

# Apart from `lint`, because the dev extra does not bring these two tools.
lint-ci: lint-dockerfile lint-jenkinsfile

require = @command -v $(1) >/dev/null || { echo '$@ needs $(1) on PATH: $(2)' >&2; exit 1; }

lint-dockerfile:
	$(call require,hadolint,see https://github.com/hadolint/hadolint)
	hadolint Dockerfile

lint-jenkinsfile:
	$(call require,groovy,install the groovy package of Debian or conda-forge)
	groovy .ci/check_jenkinsfile.groovy Jenkinsfile

ifneq ($(VENV),none)
$(RUN_PYTHON):
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml constraints.txt | $(RUN_PYTHON)
	$(RUN_PYTHON) -m pip install --quiet -c constraints.txt -e .
	touch $@

$(DEV_INSTALLED): pyproject.toml constraints.txt .ci/install_transformer_engine.py | $(RUN_PYTHON)
	$(RUN_PYTHON) -m pip install --quiet -c constraints.txt -e '.[dev]'
	$(RUN_PYTHON) .ci/install_transformer_engine.py
	touch $@ $(INSTALLED)
endif
