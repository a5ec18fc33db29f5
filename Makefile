# Each target sets up what it needs in .venv, so any of them can be the first command.
PYTHON ?= python3
VENV := .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

# The suite starts Python about a thousand times, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

# CI uses its environment once, and imports only a small part of what it installs.
PIP := $(BIN)/python -m pip install --quiet $(if $(CI),--no-compile)
# One more than a small machine has cores, since some tests only wait.
WORKERS ?= 3
CPP := $(shell find native tests/native -name '*.?pp')

.PHONY: demo test test-all conformance lint format docs install-check versions bench bench-calls \
	bench-variants bench-engines bench-arrays bench-torch bench-gradients torch-suite mpi4py-suite \
	bench-adapter bench-busy compiled-libraries bench-everyday-engines mistakes soak tsan asan clean \
	bench-autograd bench-jit bench-recovery bench-array-peers

demo: $(VENV)/demo
	$(BIN)/rankmesh run -n 4 examples/digits.py

# It installs nothing large, and skips the tests of PyTorch and JAX unless those are there.
# With ARGS, this is one plain run of pytest.
test: $(or $(wildcard $(VENV)/tools),$(VENV)/test-tools)
	$(BIN)/pytest $(or $(ARGS),--numprocesses $(WORKERS) --dist loadgroup)

test-all: $(VENV)/tools
	$(BIN)/pytest --every-engine $(ARGS)

conformance: test-all

lint: $(VENV)/tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy src tests/interface/typed_program.py
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: $(VENV)/tools
	$(BIN)/ruff check --select I --fix --quiet
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP)

docs: $(VENV)/tools
	$(BIN)/mkdocs build --strict --site-dir build/site

# Builds the last commit, and installs it in every way. ARGS may name the interpreters.
install-check:
	$(PYTHON) tests/packaging/install_check.py $(ARGS)

# The oldest and the newest releases of what we depend on. ARGS="--only newest-torch" picks one.
versions:
	$(PYTHON) tests/packaging/versions.py $(ARGS)

bench: $(VENV)/tools
	$(BIN)/python benchmarks/compare.py $(ARGS)

bench-calls: $(VENV)/tools
	$(BIN)/python benchmarks/sweep.py $(ARGS)

bench-adapter: $(VENV)/tools
	$(BIN)/python benchmarks/adapter.py $(ARGS)

bench-busy: $(VENV)/tools
	$(BIN)/python benchmarks/busy.py $(ARGS)

bench-variants: $(VENV)/tools
	$(BIN)/python benchmarks/variants.py

bench-engines: $(VENV)/tools
	$(BIN)/python benchmarks/engines.py $(ARGS)

bench-everyday-engines: $(VENV)/tools
	$(BIN)/python benchmarks/everyday_engines.py $(ARGS)

bench-arrays: $(VENV)/tools
	$(BIN)/python benchmarks/arrays.py $(ARGS)

bench-array-peers: $(VENV)/tools
	$(BIN)/python benchmarks/array_peers.py $(ARGS)

bench-torch: $(VENV)/tools
	$(BIN)/python benchmarks/training.py $(ARGS)

bench-autograd: $(VENV)/tools
	$(BIN)/python benchmarks/autograd.py $(ARGS)

bench-jit: $(VENV)/tools
	$(BIN)/python benchmarks/jit.py $(ARGS)

bench-recovery: $(VENV)/tools
	$(BIN)/python benchmarks/recovery.py $(ARGS)

bench-gradients: $(VENV)/tools
	$(BIN)/python benchmarks/gradients.py $(ARGS)

# PyTorch's own distributed tests, which ship inside it, on our backend.
torch-suite: $(VENV)/tools
	$(PIP) expecttest
	$(BIN)/python benchmarks/loopback.py $(BIN)/python tests/training/shipped_suite.py $(ARGS)

# The tests in mpi4py's source distribution, on MPICH and on our adapter.
mpi4py-suite: $(VENV)/tools
	$(BIN)/python tests/mpi/outside_suite.py $(ARGS)

# Against conda-forge's MPI builds of h5py and petsc4py.
compiled-libraries: $(VENV)/tools
	$(BIN)/pytest --every-engine tests/mpi/test_compiled_libraries.py

mistakes: $(VENV)/tools
	$(BIN)/python benchmarks/mistakes.py $(ARGS)

soak: $(VENV)/tools
	for ranks in 2 3 8; do $(BIN)/rankmesh run -n $$ranks tests/soak.py 1000000 || exit; done
	$(BIN)/python tests/soak_kills.py 200
	$(BIN)/python tests/soak_recovery.py 2000
	for ranks in 2 3; do $(BIN)/rankmesh run -n $$ranks tests/interrupts.py 100000 || exit; done

# The algorithms by their numbers in native/job/tuning.hpp.
ALGORITHMS := 0 1 2 3 4 5 6
TSAN_STEPS ?= 600
tsan: $(VENV)/builder
	cmake -S . -B build/tsan -G Ninja -DCMAKE_BUILD_TYPE=RelWithDebInfo -DRANKMESH_STRESS=ON \
		-DRANKMESH_SANITIZE=thread -DRANKMESH_WERROR=ON
	cmake --build build/tsan
	for ranks in 2 3 5 8 17; do for cores in 1 128; do for algorithm in $(ALGORITHMS); do \
		TSAN_OPTIONS=halt_on_error=1 setarch -R build/tsan/stress $$ranks $$cores $$algorithm \
			$$(($(TSAN_STEPS) / ranks)) || exit; \
	done; done; done

# A second environment holds the instrumented build and borrows everything else from the first.
# Python itself is not instrumented, so the sanitizer has to be loaded ahead of it.
# The quarantine is small because the suite keeps dozens of processes alive.
# The sanitizer aborts inside UCX's cma transport, while MPI starts.
ASAN := build/asan/venv
asan: $(VENV)/tools
	$(BIN)/python -m venv $(ASAN)
	echo $(abspath $(VENV))/lib/python*/site-packages > $$(echo $(ASAN)/lib/python*/site-packages)/dev.pth
	ln -sf $(BIN)/mpiexec $(BIN)/hydra_pmi_proxy $(ASAN)/bin
	ln -sf $(abspath $(VENV))/lib/libmpi.so.12 $(abspath $(VENV))/lib/mpich $(ASAN)/lib
	$(ASAN)/bin/python -m pip install --quiet --no-deps --no-build-isolation --ignore-installed . \
		--config-settings=build-dir=build/asan/cmake --config-settings=cmake.define.RANKMESH_SANITIZE=address,undefined
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		LD_LIBRARY_PATH=$(abspath $(VENV))/lib UCX_TLS=^cma \
		ASAN_OPTIONS=detect_leaks=0:handle_segv=0:handle_sigbus=0:allocator_may_return_null=1:quarantine_size_mb=32 \
		$(ASAN)/bin/python -m pytest -m "not measures_memory" --timeout 600 $(ARGS)

clean:
	rm -rf $(VENV) build

$(VENV)/builder:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "rankmesh needs Python 3.11 or later: name one, as in make PYTHON=python3.12" >&2; exit 1; }
	@command -v $${CXX:-c++} >/dev/null || \
		{ echo "rankmesh needs a C++20 compiler: install g++, or name one in CXX" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(PIP) scikit-build-core nanobind numpy cmake ninja
	touch $@

SOURCES := pyproject.toml CMakeLists.txt $(filter native/%,$(CPP))
# Warnings are errors only in CI, so that a newer compiler's cannot stop a newcomer.
BUILD_FLAGS := --no-build-isolation --config-settings=build-dir=build/dev \
	--config-settings=cmake.define.RANKMESH_WERROR=$(if $(CI),ON,OFF)
BUILD := $(PIP) $(BUILD_FLAGS)

$(VENV)/demo: $(VENV)/builder $(SOURCES)
	$(BUILD) --editable . scikit-learn
	touch $@

$(VENV)/test-tools: $(VENV)/builder requirements-test.txt $(SOURCES)
	$(BUILD) --editable '.[examples]' --requirement requirements-test.txt
	touch $@

$(VENV)/requirements: $(VENV)/builder requirements-dev.txt requirements-test.txt
	$(PIP) --requirement requirements-dev.txt
	touch $@

# Compiles ahead, so that `make -j2` can do it while pip installs the requirements.
$(VENV)/compiled: $(VENV)/builder
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir build/dev/wheel $(BUILD_FLAGS) .
	touch $@

# Everything that a developer needs.
$(VENV)/tools: $(VENV)/requirements $(VENV)/compiled $(SOURCES)
	$(BUILD) --editable '.[examples]'
	touch $@
