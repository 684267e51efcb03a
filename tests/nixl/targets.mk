.PHONY: test-nixl test-vllm test-sglang test-torch-transport

suites: test-nixl

test-nixl: nixl-package
	@$(SETUP) gtest peers
	$(CONFIGURE) -B $(RELEASE) -DPUSHMESH_TESTS=ON
	$(BUILD) $(RELEASE) --target cuda_double
	$(PYTEST) tests/nixl --ignore tests/nixl/callers

# The rest are not part of `test`: they install large programs, which get a network of their own.
test_caller = NETLAB_TIMEOUT=3600 tests/bench/netlab.sh 1 none \
  build/$(1)-venv/bin/python -m pytest -o faulthandler_timeout=0 tests/nixl/callers/$(2)

test-vllm: nixl-package
	@$(SETUP) compat vllm
	$(call test_caller,vllm,test_vllm.py)

test-sglang: nixl-package
	@$(SETUP) compat sglang
	$(call test_caller,sglang,test_sglang.py)

test-torch-transport: nixl-package
	@$(SETUP) compat sglang
	$(call test_caller,sglang,test_torch_transport.py)
