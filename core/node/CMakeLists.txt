pushmesh_layer(node
  SOURCES address.cc endpoint.cc initial_links.cc node.cc startup.cc
  USES pushmesh_cuda pushmesh_ops pushmesh_pool pushmesh_rma pushmesh_store)
