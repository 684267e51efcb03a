pushmesh_test(memory SOURCES copy_test.cc heap_test.cc tensor_test.cc USES pushmesh_kernels)
