PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
REASONER ?= HuggingFaceTB/SmolLM3-3B
PROMPT ?= Why is the sky blue? Explain it step by step.
export MODEL REASONER PROMPT

comma := ,
VENV := .venv
BIN := $(VENV)/bin
SYSTEM_PATH := $(PATH)
export PATH := $(CURDIR)/$(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
CXX_FILES = $(shell find bench csrc examples include tests -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu')

# $(call cmake_build,folder,options): the core and its tests or benchmark, with CMake alone.
cmake_build = cmake -S . -B build/$(1) -G Ninja --log-level=WARNING -DREASONING_CORE_WERROR=ON \
	-DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" $(2) && \
	scripts/phase build cmake --build build/$(1) -- --quiet
sanitized = -DREASONING_CORE_TESTS=ON -DREASONING_CORE_SANITIZE=$(1) -DCMAKE_BUILD_TYPE=None \
	-DCMAKE_CXX_FLAGS="-O1 -g1"

.PHONY: demo test test-full test-arm install lint format test-cpp test-cuda test-python compiled native headers \
	prepare test-others fuzz bench bench-core gpu-check clean

demo: install
	$(BIN)/reasoning-core search "$$MODEL" "$$PROMPT" --strategy beam:width=3,children=3,step_tokens=48

test: prepare
	@$(MAKE) --no-print-directory native
	@$(MAKE) --no-print-directory -j2 --output-sync -o native test-python test-others

# pip uses one core and often waits, so it runs beside the compiler.
prepare:
	@$(MAKE) --no-print-directory -j2 --output-sync $(VENV)/.dev-tools compiled

# Each of these uses about one core, so they take turns beside the Python tests.
test-others:
	@$(MAKE) --no-print-directory -j1 -o native test-cpp test-cuda lint

long_soak := REASONING_CORE_SOAK_SECONDS=60
test-full: test
	scripts/tidy --all
	REASONING_CORE_TEST_SCALE=40 $(long_soak) $(BIN)/ctest --test-dir build/native --output-on-failure
	$(call cmake_build,asan,$(call sanitized,address$(comma)undefined))
	$(long_soak) $(BIN)/ctest --test-dir build/asan --output-on-failure
	$(call cmake_build,tsan,$(call sanitized,thread) -DREASONING_CORE_CUDA=OFF)
	$(long_soak) setarch -R build/tsan/tests/cpp/core_tests
	$(BIN)/pytest -m slow

CLANG ?= clang++
FUZZ_SECONDS ?= 600
fuzz: $(VENV)/.dev-tools native
	$(PIP) install atheris
	$(call cmake_build,fuzz,$(call sanitized,address$(comma)undefined) -DREASONING_CORE_FUZZ=ON \
		-DCMAKE_CXX_COMPILER=$(CLANG) $(foreach part,TESTS CUDA SHARED WERROR,-DREASONING_CORE_$(part)=OFF))
	scripts/fuzz $(FUZZ_SECONDS)

test-arm: headers
	$(call cmake_build,arm,-DREASONING_CORE_TESTS=ON --toolchain tests/cpp/aarch64.cmake)
	$(BIN)/ctest --test-dir build/arm --output-on-failure

$(VENV)/.build-tools: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) install scikit-build-core pybind11 nlohmann-json cmake ninja
	touch $@

$(VENV)/.dev-tools: $(VENV)/.build-tools requirements-dev.txt
	scripts/phase pip $(PIP) install --no-compile -r requirements-dev.txt
	touch $@

# An editable install that keeps its build folder, so that doing it again takes seconds.
install: $(VENV)/.build-tools
	@echo "Building and installing reasoning_core; the first time takes a few minutes."
	$(PIP) install --no-build-isolation --config-settings=build-dir=build/python -e '.[serve]'

# All that the C++ needs from a network. A copy of the checkout that has them builds without one.
headers: $(VENV)/.build-tools
	@scripts/get-headers

# CuTe, which the emulator's fragment layouts are checked against.
build/cutlass: | $(VENV)/.build-tools
	$(PIP) install --no-deps --no-compile --target $@ nvidia-cutlass==4.2.0.0

# The tests and the benchmark with CMake alone, and then an editable install from the same objects.
native_parts = $(foreach part,TESTS BENCH WERROR SHARED,$(1)REASONING_CORE_$(part)=ON)
compiled: headers build/cutlass
	$(call cmake_build,native,$(call native_parts,-D) -DREASONING_CORE_PYTHON=ON \
		-Dpybind11_DIR="$$($(BIN)/python -c 'import pybind11; print(pybind11.get_cmake_dir())')")
native: compiled
	$(PIP) install --no-build-isolation --config-settings=build-dir=build/native \
		$(call native_parts,--config-settings=cmake.define.) -e .

lint: $(VENV)/.dev-tools native
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	scripts/phase mypy $(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	scripts/phase clang-tidy scripts/tidy

format: $(VENV)/.dev-tools
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_FILES)

test-cpp: native
	scripts/phase 'C++ tests' build/native/tests/cpp/core_tests

EMULATED := build/native/tests/cuda/emulated_cuda_tests
test-cuda: native
	@if [ -x $(EMULATED) ]; then scripts/phase 'CUDA tests' $(EMULATED); \
	else echo "SKIPPED: the CUDA backend was neither built nor tested, since there is no usable nvcc."; fi

# It uses the machine's own Python, CMake and PyTorch, and installs nothing.
gpu-check: PATH := $(SYSTEM_PATH):$(PATH)
gpu-check:
	$(PYTHON) bench/gpu/check.py $(ARGS)

# A file's tests share their models and servers, so each file goes to one worker. With several
# workers, the threads of PyTorch and NumPy would only spin against each other.
test-python: $(VENV)/.dev-tools native
	OMP_NUM_THREADS=1 scripts/phase 'Python tests' $(BIN)/pytest -n $(JOBS) --dist loadfile

bench-core: native
	build/native/bench/reasoning-bench "$$($(BIN)/python scripts/model_folder.py "$$MODEL")" $(ARGS)

# The peers get environments of their own. llama.cpp compiles for this machine, which takes minutes.
PEERS ?= build/peers
$(PEERS)/%/.installed: bench/peers/requirements-%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip --quiet install -r $<
	$(@D)/bin/python -m pip --quiet uninstall --yes torchvision # It may not match torch.
	touch $@

bench: install $(PEERS)/llama/.installed $(PEERS)/openvino/.installed
	$(BIN)/python bench/peers/compare.py "$$($(BIN)/python scripts/model_folder.py "$$MODEL")" \
		"$$($(BIN)/python scripts/model_folder.py "$$REASONER")" $(PEERS) $(ARGS)

clean:
	rm -rf build dist $(VENV)
