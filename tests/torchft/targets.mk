.PHONY: test-torchft

suites: test-torchft

# torchft's servers listen on every interface, so they get a network of their own.
test-torchft: python-package
	@$(SETUP) torchft
	PYTHONPATH="$(CURDIR)/tests/torch" tests/bench/netlab.sh 1 none \
	  build/torchft-venv/bin/python -m pytest tests/torchft
