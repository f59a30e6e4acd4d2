PYTHON ?= python3
# What to install as torch. If this is empty and $(PYTHON) has torch, .venv borrows that one.
TORCH ?=
DEFAULT_TORCH := torch==2.13.0 "triton==3.7.1; sys_platform == 'linux'"
PYTEST_ARGS ?=
ASV_ARGS ?=
FAMILY ?=
CHECK_ARGS ?=
DRILL_ARGS ?=
COMMITS ?=
HISTORY_ARGS ?=
PEERS_ARGS ?=
PUBLISH_ARGS ?=

VENV := .venv
RUN := $(VENV)/bin/python -m
INSTALL := $(RUN) pip install --quiet --disable-pip-version-check
has = -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("$(1)"))'

.PHONY: test test-all docs test-neuron bench check drill history bisect peers profile kernels site publish lint lint-workflows sanitize setup

PYTEST := OMP_NUM_THREADS=1 $(RUN) pytest --numprocesses logical --maxprocesses 8 --dist worksteal

test: $(VENV)/.has-test $(VENV)/.has-bench
	$(PYTEST) -m 'not slow' $(PYTEST_ARGS)

test-all: setup
	$(PYTEST) $(PYTEST_ARGS)

docs: $(VENV)/.has-lint $(VENV)/.has-oracle $(VENV)/.has-bench
	$(RUN) scripts.api_reference
	$(RUN) history.figures

# Fails where there is no Neuron device, instead of skipping.
test-neuron: $(VENV)/.has-test
	$(VENV)/bin/python -c 'import torch, torch_neuronx; torch.zeros(1).to("neuron")'
	$(RUN) pytest tests/mamba3/test_neuron.py $(PYTEST_ARGS)

bench: $(VENV)/.has-bench
	@$(RUN) history.bench $(ASV_ARGS)

check: $(VENV)/.has-bench
	@$(RUN) history.check $(FAMILY) $(CHECK_ARGS)

drill: $(VENV)/.has-bench
	@$(RUN) history.drill $(DRILL_ARGS)

history: $(VENV)/.has-bench
	@$(RUN) history.record $(HISTORY_ARGS) $(COMMITS)

bisect: $(VENV)/.has-bench
	@$(RUN) history.bisect "$$SERIES" $(COMMITS)

peers: $(VENV)/.has-bench
	@$(RUN) history.peers $(PEERS_ARGS)

profile: $(VENV)/.has-bench
	@$(RUN) benchmarks.profile "$$CASE"

kernels: $(VENV)/.has-bench
	@$(RUN) benchmarks.kernels

site: $(VENV)/.has-bench
	@$(RUN) history.site

publish: $(VENV)/.has-bench
	@$(RUN) history.publish $(PUBLISH_ARGS)

lint: $(VENV)/.has-lint $(VENV)/.has-oracle
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) scripts.api_reference --check

lint-workflows:
	actionlint

# Without the caching allocator, an access just past a tensor is past its allocation too.
# PyTorch's own kernels, whose names are mangled, are left unchecked to save time.
# With host backtraces, or when it follows child processes, the sanitizer hangs on a threaded program
# even without fastkern. The API errors are cuda-bindings' probes for functions, at import.
sanitize: $(VENV)/.has-test
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
		--target-processes application-only --launch-timeout 0 --report-api-errors no \
		--show-backtrace device --kernel-name-exclude kns=_Z \
		$(RUN) pytest -m 'gpu and not unsanitized' $(PYTEST_ARGS)

setup: $(addprefix $(VENV)/.has-,test bench lint plot oracle compilers site-test)

$(VENV)/pyvenv.cfg:
	if [ -z '$(strip $(TORCH))' ] && $(PYTHON) $(call has,torch); then \
		$(PYTHON) -m venv $$($(PYTHON) $(call has,pip) && echo --without-pip) $(VENV) && \
		$(PYTHON) -P -c 'import sys; print(*sys.path, sep="\n")' \
			> "$$(echo $(VENV)/lib/python*/site-packages)/host.pth"; \
	else \
		$(PYTHON) -m venv $(VENV); \
	fi

$(VENV)/.has-torch: | $(VENV)/pyvenv.cfg
	$(if $(TORCH),,$(VENV)/bin/python $(call has,torch) ||) $(INSTALL) $(or $(TORCH),$(DEFAULT_TORCH))
	$(INSTALL) 'setuptools>=70.1'
	touch $@

# A CUDA build of torch brings Triton and NVRTC itself.
$(VENV)/.has-compilers: | $(VENV)/.has-torch
	$(VENV)/bin/python -c 'import sys, torch; sys.exit(not torch.version.cuda)' || \
		$(INSTALL) --no-build-isolation --editable '.[compile]' || \
		echo "Note: without Triton and NVRTC, spills and simulated errors show as n/a." >&2
	touch $@

$(VENV)/.has-bench: | $(VENV)/.has-compilers

$(VENV)/.has-%: pyproject.toml | $(VENV)/.has-torch
	$(INSTALL) --no-build-isolation --editable '.[$*]'
	touch $@
