.PHONY: test-torch test-torch-reconfigure bench-torch bench-recovery bench-weights

suites: test-torch

test-torch: python-package
	@$(SETUP) training
	PATH="$(VENV):$$PATH" $(PYTEST) tests/torch

# Not part of `test`: torch 2.16 takes several GB.
test-torch-reconfigure: python-package
	@$(SETUP) sglang
	PUSHMESH_RECONFIGURATIONS=500 build/sglang-venv/bin/python -m pytest \
	  tests/torch/test_reconfiguration.py tests/torch/torch_2_14.py

bench-torch: python-package
	"$(VENV)/python" tests/bench/torch_backend.py $(BENCH)

# Gloo's reconfiguration needs a later torch than the tests have. torchrun gets a network of its own.
bench-recovery: python-package
	@$(SETUP) sglang
	NETLAB_TIMEOUT=1800 tests/bench/netlab.sh 1 none \
	  build/sglang-venv/bin/python tests/bench/recovery.py $(RECOVERY)

bench-weights: python-package
	"$(VENV)/python" tests/bench/weights_netlab.py $(BENCH)
