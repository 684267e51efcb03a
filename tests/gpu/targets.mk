.PHONY: test-python-cuda

test: test-python-cuda

# Against the driver's double. test_torch_cuda.py needs a real GPU: see `make gpu-bundle`.
test-python-cuda: compat-package
	@$(SETUP) build gtest cuda training
	$(CONFIGURE) -B $(RELEASE) -DPUSHMESH_TESTS=ON
	$(BUILD) $(RELEASE) --target cuda_double
	for tests in tests/gpu/test_python_cuda.py tests/gpu/test_host_waits.py; do \
	  LD_PRELOAD="$(CURDIR)/$(RELEASE)/tests/gpu/libcuda.so.1" "$(VENV)/python" -X dev $$tests || exit; \
	done
