# Installs the packages as a user would, outside the checkout.

.PHONY: test-packages

suites: test-packages

test-packages: dist gpu-bundle
	@$(SETUP) abi minimal
	WERROR=$(WERROR) build/dist-venv/bin/python -m pytest tests/packages
