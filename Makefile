# Each target sets up .venv itself.
PYTHON ?= python3
BIN := .venv/bin
CAMERA_PEERS := .cache/camera-peers
BUILD_INPUTS := pyproject.toml setup.py $(wildcard rolloutstore/kernel/c/*)
# These start browsers, servers or ranks, or cut a job at each of its steps.
SLOW_TESTS := tests/view/test_browser.py tests/view/test_firefox.py tests/view/test_marks.py \
	tests/remote/test_cache.py tests/remote/test_connections.py tests/remote/test_transfer.py \
	tests/training/test_torch_processes.py tests/training/test_trainers.py \
	tests/faults/test_every_step.py tests/faults/test_programs.py tests/conversion/test_limits.py
PYTEST := $(BIN)/pytest -q -rs -n 2 --dist worksteal

.PHONY: demo test test-slow test-floors lint reference fuzz bench check-pictures check-arm check-windows check-lerobot check-rlds

demo: .venv/installed-demo
	$(BIN)/python examples/demo.py

test: .venv/installed-dev
	$(PYTEST) $(addprefix --ignore=,$(SLOW_TESTS))

test-slow: .venv/installed-dev
	$(PYTEST) $(SLOW_TESTS)

test-floors: .venv/installed-dev
	bash .ci/test-floors

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/installed-dev
	$(BIN)/python docs/make_reference.py

fuzz:
	sh benchmarks/faults/fuzz_kernel.sh

check-arm check-windows: .venv/installed-dev
	$(BIN)/python checks/other_platform.py $(@:check-%=%)

check-lerobot: $(CAMERA_PEERS)/installed
	$(CAMERA_PEERS)/bin/pip check
	LD_LIBRARY_PATH=$(abspath $(CAMERA_PEERS))/ffmpeg/lib $(CAMERA_PEERS)/bin/pytest -q checks/test_lerobot*.py $(ARGS)

check-rlds: .venv/peer-rlds/installed
	.venv/peer-rlds/bin/pytest -q checks/test_rlds.py

.venv/peer-rlds/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable '.[video]' pytest torch==2.13.0 tensorflow-cpu tensorflow-datasets importlib_resources
	touch $@

bench: .venv/installed-bench $(CAMERA_PEERS)/installed
	$(BIN)/python -m benchmarks --lerobot $(CAMERA_PEERS) $(ARGS)

check-pictures: $(CAMERA_PEERS)/installed
	$(CAMERA_PEERS)/bin/pytest -q checks/test_torchvision.py

# conda-forge has torch and torchvision for CPUs alone, and the shared FFmpeg that torchcodec loads.
$(CAMERA_PEERS)/bin/python:
	micromamba create --quiet --yes --channel conda-forge --prefix $(abspath $(CAMERA_PEERS)) \
		python=3.12 pip pytorch-cpu=2.13 torchvision
	micromamba create --quiet --yes --channel conda-forge --prefix $(abspath $(CAMERA_PEERS))/ffmpeg ffmpeg=7

# Later builds of torchcodec need CUDA.
$(CAMERA_PEERS)/installed: $(CAMERA_PEERS)/bin/python $(BUILD_INPUTS)
	$< -m pip install --quiet --editable '.[video,remote]' pytest 'lerobot[training,lancedb-convert]==0.7.1' \
		torch==2.13.0 torchvision==0.28.0 torchcodec==0.13.0
	touch $@

.venv/with-pip:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	touch $@

.venv/installed-%: .venv/with-pip $(BUILD_INPUTS)
	$(BIN)/python -m pip install --quiet --group $* --editable '.[hdf5,dask,remote,gym,video,ros]'
	touch $@
