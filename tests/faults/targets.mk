.PHONY: test-faults

suites: test-faults

test-faults: python-package
	@$(SETUP) compat
	PATH="$(VENV):$$PATH" $(PYTEST) tests/faults
