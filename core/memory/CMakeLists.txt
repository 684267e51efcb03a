pushmesh_layer(memory
  SOURCES budget.cc buffer.cc heap.cc heap_fork.cc memory.cc segment.cc
          tensor.cc
  USES pushmesh_base)
