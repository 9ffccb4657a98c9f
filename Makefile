PYTHON ?= python3
VENV := .venv
CONTROL := .build/control
SYSTEM_PYTHON := .build/system-python
UV := $(VENV)/bin/uv
CPU_TORCH := torch==2.13.0
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
FOR_GPUS := vllm,kernels
EXTRAS := $(if $(filter 0,$(GPU)),train,$(FOR_GPUS)),dev
PACKAGES := openssh-server openssh-client iproute2 nftables procps python3 g++ tcsh fish zsh libpam-oath oathtool cron curl rsync
TEST_MODELS := distilbert/distilgpt2
PYTEST := CLUSTERCTL_TEST_INSTALL=$(CONTROL) $(VENV)/bin/pytest

.PHONY: demo setup system-packages control quick-setup test-setup test-quick test test-slow soak bench-cluster lint lab

# Always on the shipped inventory, whatever cluster the shell names. `down` runs however the job ends.
demo: export CLUSTERCTL_INVENTORY = inventory.toml
demo: setup
	$(VENV)/bin/clusterctl up
	trap '$(VENV)/bin/clusterctl stop demo --timeout 0 >/dev/null 2>&1; $(VENV)/bin/clusterctl down' EXIT; \
	  trap 'exit 130' INT; $(VENV)/bin/clusterctl submit ppo.toml

setup: $(VENV)/.ready

# Without a GPU, a CPU build of torch saves several GB. Where none is to be had, the usual one serves.
# Lab hosts cannot write bytecode, and uv makes it only for what it installs itself.
$(VENV)/.ready: pyproject.toml
	test -x $(UV) || { $(PYTHON) -m venv $(VENV) && $(VENV)/bin/pip install -q uv; }
ifeq ($(GPU),0)
	$(VENV)/bin/pip install -q --no-compile --no-deps '$(CPU_TORCH)+cpu' 2>/dev/null \
	  || $(UV) pip install -q -p $(VENV) --torch-backend cpu '$(CPU_TORCH)' || true
endif
	$(UV) pip install -q -p $(VENV) --compile-bytecode -e '.[$(EXTRAS)]'
	$(VENV)/bin/python -m compileall -qq -j 2 $(VENV)/lib/python*/site-packages/torch || true
	touch $@

system-packages:
	@missing=$$(for p in $(PACKAGES); do dpkg -s $$p >/dev/null 2>&1 || echo $$p; done); \
	if [ -z "$$missing" ]; then :; \
	elif [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
	  apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $$missing >/dev/null; \
	else echo "Not installed, so some tests will be skipped:" $$missing; fi

# What a user gets from `pip install .`. The lab's laptop runs this one.
control:
	test -x $(CONTROL)/bin/pip || $(PYTHON) -m venv $(CONTROL)
	$(CONTROL)/bin/pip install -q .

# For the script reader's tests on the distribution's own Python, whose `re` may be older than that of .venv.
$(SYSTEM_PYTHON)/.ready: pyproject.toml | $(VENV)/.ready system-packages
	if /usr/bin/python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then \
	  $(UV) venv -q --clear -p /usr/bin/python3 $(@D) \
	  && $(UV) pip install -q -p $(@D) -e . pytest pytest-timeout hypothesis \
	  && touch $@; \
	fi

# The lab has no route out, so models are fetched first. Its users must be able to read them.
quick-setup: setup system-packages
	$(VENV)/bin/python -c 'import sys; from clusterctl.common.data.hub import model_folder; from tests.lab.modes import open_to_all; [open_to_all(model_folder(name).parents[1]) for name in sys.argv[1:]]' $(TEST_MODELS)

test-setup: quick-setup control $(SYSTEM_PYTHON)/.ready
	$(VENV)/bin/python -m compileall -q clusterctl

# For every edit. It tests the working tree, so nothing is installed again.
test-quick: quick-setup
	$(VENV)/bin/pytest -m 'not (lab or long or slow or vllm or soak)' -n 2 --dist loadfile $(ARGS)

# Two files at a time, since a lab spends much of its time waiting.
test: test-setup
	$(PYTEST) -n 2 --dist loadfile --durations 15 $(ARGS)

test-slow: test-setup
	$(PYTEST) -m slow -n 2 --dist loadfile --durations 15 $(ARGS)

soak: test-setup
	$(PYTEST) -m soak -s

bench-cluster: setup system-packages
	$(VENV)/bin/python -m benchmarks.cluster $(ARGS)

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

lab: setup system-packages
	$(VENV)/bin/python -m tests.lab $(HOSTS)

include $(wildcard mk/*.mk)
