pushmesh_layer(node
  SOURCES initial_links.cc node.cc startup.cc
  USES pushmesh_cuda pushmesh_ops pushmesh_store)
