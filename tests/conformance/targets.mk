# The drivers of Java and Rust have their targets beside those bindings.
.PHONY: test-conformance conformance-c conformance-python

suites: test-conformance

test-conformance: conformance-c conformance-python conformance-java conformance-rust
	$(PYTEST) tests/conformance

# test_reach.py reads the symbols of cpp_test.
conformance-c:
	@$(SETUP) build gtest cuda
	$(CONFIGURE) -B $(RELEASE) -DPUSHMESH_TESTS=ON
	$(BUILD) $(RELEASE) --target conformance_driver cpp_test cuda_double
	@mkdir -p build/conformance
	ln -sfr $(RELEASE)/bin/conformance_driver build/conformance/c

conformance-python: python-package
	@mkdir -p build/conformance
	printf '#!/bin/sh\nexec "%s" "%s"\n' "$(VENV)/python" \
	  "$(CURDIR)/tests/conformance/python/driver.py" >build/conformance/python
	@chmod +x build/conformance/python

# The languages' rows of the benchmark; Python's program needs no building.
bench: bench-java bench-rust
