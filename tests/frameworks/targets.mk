.PHONY: test-frameworks

# Not part of `test`: it installs four frameworks, and compiles a model.
test-frameworks: python-package
	@$(SETUP) frameworks
	PATH="$(CURDIR)/build/frameworks-venv/bin:$$PATH" \
	  python -m pytest -o faulthandler_timeout=0 tests/frameworks
