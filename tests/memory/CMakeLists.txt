pushmesh_test(memory
  SOURCES budget_test.cc copy_test.cc heap_test.cc tensor_test.cc
  USES pushmesh_kernels)
