# Front door to CMake, pytest and the linters. Each target first installs what it needs, through
# packaging/setup.sh, and everything that is built goes under build/.

JOBS ?= $(shell nproc)
# Many tests wait for a time-out, so more run at once than there are cores.
TEST_JOBS ?= $(shell echo $$(($(JOBS) < 8 ? $(JOBS) + 1 : 8)))
PREFIX ?= /usr/local
WERROR ?= OFF
TIDY_UNITY ?= ON
TIDY_CACHE ?= build/lint/passed
BENCH ?=

SETUP := packaging/setup.sh
RELEASE := build/release
VENV := $(CURDIR)/build/venv/bin
LINTERS := $(CURDIR)/build/lint-venv/bin
MPI := $(CURDIR)/build/mpi/bin

CONFIGURE := cmake -S . -G Ninja --log-level=WARNING -DPUSHMESH_WERROR=$(WERROR)
BUILD := cmake --build
CTEST := ctest --output-on-failure --no-tests=error -j$(TEST_JOBS) --test-dir
PYTEST := "$(VENV)/python" -m pytest -n $(TEST_JOBS) --dist worksteal
# For the builds that `test` starts early, and that their suites may reach before they have ended.
ALONE = mkdir -p build && flock build/$@.lock
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# The packages compile the same sources in other folders, which ccache is not to tell apart. Nor
# the locale that Python sets for the builds that it starts.
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1
export CCACHE_SLOPPINESS := locale
# Tests and benchmarks leave no token in the home folder.
export PUSHMESH_TOKEN_FILE := $(CURDIR)/build/token

# Sanitizers older than GCC 14 cannot lay out their memory under the 32 bits of address
# randomization that newer kernels use. Some containers forbid turning it off.
FIXED_ADDRESSES = $(shell setarch -R true 2>/dev/null && echo setarch -R)

files = $(wildcard $(shell git ls-files --cached --others --exclude-standard $(1)))

.NOTPARALLEL:
.PHONY: build setup demo check test suites build-tests test-native build-address build-thread \
        test-address test-thread python-package test-python lint lint-tools lint-quick lint-tidy \
        format bench bench-store install clean

build:
	@$(SETUP) build
	$(CONFIGURE) -B $(RELEASE)
	$(BUILD) $(RELEASE) --target pushmesh pushmesh_cli

setup:
	@$(SETUP) build

# Compiled as a user's program would be.
demo: build
	$(CC) -std=c99 -O2 -Icapi/include examples/c/attention_ffn.c -o build/demo \
	  -L$(RELEASE)/lib -Wl,-rpath,'$$ORIGIN/release/lib' -lpushmesh -lm
	$(RELEASE)/bin/pushmesh run -w 2 -s 2 --serve build/demo -- build/demo

# A quick check of a change. It leaves out the slowest native tests, and most of those in Python.
SLOW_TESTS := softroce|Large|Scale|ReplacementsLeaveNothing
QUICK_TESTS := exchange reductions groups store tensors ops prepared endpoint_transfers

check: lint-quick build-tests python-package
	$(CTEST) $(RELEASE) --progress -E '$(SLOW_TESTS)'
	PATH="$(VENV):$$PATH" $(PYTEST) -q $(QUICK_TESTS:%=tests/python/test_%.py)

# The last suites' builds run in the time that the others leave idle; one that fails there is tried
# again, and shown, by its suite. Setting up comes first, since apt may upgrade the C library's
# headers for clang, which would spoil ccache's work.
test:
	@$(SETUP) build gtest softroce ccache python cuda fuzz
	@chrt --idle 0 $(MAKE) build-address build-thread fuzzers >/dev/null 2>&1 & \
	  trap "kill $$! 2>/dev/null" EXIT INT; $(MAKE) --no-print-directory suites

suites: test-native test-python

build-tests:
	@$(SETUP) build gtest ccache cuda
	$(CONFIGURE) -B $(RELEASE) -DPUSHMESH_TESTS=ON
	$(BUILD) $(RELEASE)

test-native: build-tests
	@$(SETUP) softroce
	$(CTEST) $(RELEASE)

build-address: SANITIZE := address,undefined
build-thread: SANITIZE := thread
build-address build-thread: build-%:
	@$(SETUP) build gtest cuda
	$(ALONE) $(CONFIGURE) -B build/$* -DPUSHMESH_TESTS=ON -DPUSHMESH_SANITIZE=$(SANITIZE)
	$(ALONE) $(BUILD) build/$*

test-address test-thread: test-%: build-%
	$(FIXED_ADDRESSES) $(CTEST) build/$*

# In the same depth of folder as the release build, so that ccache can reuse its objects.
python-package:
	@$(SETUP) build python cuda
	"$(VENV)/python" -m pip install -q --no-build-isolation --config-settings=build-dir=build/python \
	  --config-settings=cmake.define.PUSHMESH_WERROR=$(WERROR) .

test-python: python-package
	PATH="$(VENV):$$PATH" $(PYTEST) tests/python tests/cli

lint-tools:
	@$(SETUP) lint

lint: lint-quick lint-tidy

lint-quick: lint-tools
	@"$(LINTERS)/clang-format" --dry-run --Werror $(call files,'*.c' '*.cc' '*.h' '*.cu' '*.cuh')
	"$(LINTERS)/ruff" check --cache-dir build/lint/ruff
	"$(LINTERS)/ruff" format --check --cache-dir build/lint/ruff
	"$(LINTERS)/mypy" --cache-dir build/lint/mypy
	"$(LINTERS)/mypy" --cache-dir build/lint/mypy packaging/tidy.py $(call files,'tests/bench/*.py')
	"$(LINTERS)/python" packaging/layers.py
	shellcheck .ci/run $(call files,'*.sh')

# clang-tidy needs a compile command for every file, so this configures all there is to build.
lint-tidy: lint-tools
	@$(SETUP) build gtest mpi cuda
	$(CONFIGURE) -B build/lint -DPUSHMESH_WERROR=OFF -DPUSHMESH_TESTS=ON -DPUSHMESH_PYTHON=ON \
	  -DPUSHMESH_UNITY=$(TIDY_UNITY) -DPython_EXECUTABLE="$(LINTERS)/python" \
	  -DPUSHMESH_MPICC="$(MPI)/mpicc"
	@"$(LINTERS)/python" packaging/tidy.py --clang-tidy "$(LINTERS)/clang-tidy" --build build/lint \
	  --cache "$(TIDY_CACHE)" --jobs $(JOBS) $(call files,'*.c' '*.cc')

format: lint-tools
	@"$(LINTERS)/clang-format" -i $(call files,'*.c' '*.cc' '*.h' '*.cu' '*.cuh')
	"$(LINTERS)/ruff" check --cache-dir build/lint/ruff --select I --fix
	"$(LINTERS)/ruff" format --cache-dir build/lint/ruff

# BENCH holds the arguments of compare.py: make bench BENCH='shm --rounds 3'
bench: python-package
	@$(SETUP) gtest mpi peers
	$(CONFIGURE) -B $(RELEASE) -DPUSHMESH_TESTS=ON -DPUSHMESH_MPICC="$(MPI)/mpicc"
	$(BUILD) $(RELEASE) --target bench_programs
	"$(VENV)/python" tests/bench/compare.py --programs $(RELEASE)/bin --mpirun "$(MPI)/mpirun" $(BENCH)

.PHONY: bench-failover bench-copies chart
bench: $(if $(BENCH),,bench-failover bench-copies bench-recovery)
bench-failover bench-copies: bench-%: python-package
	"$(VENV)/python" tests/bench/$*.py

bench-store: python-package
	"$(VENV)/python" tests/bench/store.py $(BENCH)

chart:
	python3 -X utf8 tests/bench/chart.py >build/speed.svg
	mv build/speed.svg docs/speed.svg

install: build
	cmake --install $(RELEASE) --prefix "$(PREFIX)"

clean:
	rm -rf build

# Each of these adds its own targets, and hangs them on suites, lint, format and dist.
include $(wildcard bindings/*/targets.mk packaging/targets.mk tests/*/targets.mk)

# Last, which gives their builds the most time to run beside the other suites.
suites: test-address test-thread test-fuzz
