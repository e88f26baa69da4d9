PYTHON ?= python3
WORKERS ?= 2
BIN := .venv/bin
INSTALLED := .venv/.installed

DEBIAN := chromium fonts-dejavu-core iproute2 munge openssl slurm-client slurmctld slurmd

.PHONY: demo test test-all install-check services debian lint docs site benchmark gpu-check

demo: $(INSTALLED)
	@echo "== Before fine-tuning"
	$(BIN)/spanloom eval google-t5/t5-small triage --recipe demo --split test
	@echo "== Fine-tuning"
	$(BIN)/spanloom run demo --out runs/demo

test: $(INSTALLED)
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal -m "not slow and not long" $(ARGS)

test-all: services
	SPANLOOM_NEEDS_SERVICES=1 $(MAKE) test ARGS='-m "" $(ARGS)'
	.ci/install-check --all

install-check: $(INSTALLED)
	.ci/install-check

# The programs that the tests start. Without them, those tests skip.
services: $(INSTALLED) $(patsubst %,.venv/%/.installed,servers sky readers tokenizers1 programs) debian

.venv/%/.installed: tests/%.txt | .venv
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --requirement $<
	touch $@

.venv/programs/.installed: | .venv
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge \
		rclone kubernetes-server kubernetes-client etcd
	touch $@

debian:
	dpkg --status $(DEBIAN) > /dev/null 2>&1 || { apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $(DEBIAN) > /dev/null; }

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python -m tests.reference

site: $(INSTALLED)
	$(BIN)/mkdocs build --quiet --strict

benchmark: $(INSTALLED)
	$(BIN)/pip install --quiet --requirement benchmarks/requirements.txt
	$(BIN)/python -m benchmarks.speed $(ARGS)

# It installs nothing and downloads nothing, so it takes whichever Python has this package, torch for CUDA and the dev extra.
gpu-check:
	$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch finds no GPU.')"
	HF_HUB_OFFLINE=1 $(PYTHON) -m pytest --numprocesses 4 -k "gpu or cuda" tests/devices/test_engines.py tests/devices/test_gpu_families.py
	HF_HUB_OFFLINE=1 $(PYTHON) -m benchmarks.gpu $(ARGS)

$(INSTALLED): requirements.txt pyproject.toml | .venv
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt --editable ".[dev]"
	touch $@

# Parallel jobs install into it, and `venv` fails if another job makes its folder at the same moment.
.venv:
	mkdir -p $@
