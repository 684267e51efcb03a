.PHONY: test-python-cuda

suites: test-python-cuda

# Against the driver's double. test_torch_cuda.py needs a real GPU: see `make gpu-bundle`.
test-python-cuda: compat-package
	@$(SETUP) build gtest cuda training
	$(CONFIGURE) -B $(RELEASE) -DPUSHMESH_TESTS=ON
	$(BUILD) $(RELEASE) --target cuda_double
	for tests in python_cuda python_endpoints python_graphs stream_order; do \
	  CUDA_DOUBLE_STRICT=1 LD_PRELOAD="$(CURDIR)/$(RELEASE)/tests/gpu/libcuda.so.1" \
	    "$(VENV)/python" -X dev tests/gpu/test_$$tests.py || exit; \
	done
	"$(VENV)/python" tests/gpu/beside_nccl.py --cpu
