.PHONY: chaos test-chaos

TRIALS ?= 200
SEED ?= 0
SCENARIO ?=
CHAOS ?=

suites: test-chaos

test-chaos: TRIALS := 40

# The shim counts the library's mappings.
chaos test-chaos: compat-package
	@$(SETUP) torchft
	$(CC) -shared -fPIC tests/faults/shim.c -o build/shim.so
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 LD_PRELOAD="$(CURDIR)/build/shim.so" \
	  PYTHONPATH=tests/faults build/torchft-venv/bin/python tests/chaos/run.py \
	  --trials $(TRIALS) --seed $(SEED) $(SCENARIO:%=--scenario %) $(CHAOS)
