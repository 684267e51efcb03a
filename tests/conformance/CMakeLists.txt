# The C driver. `make test-conformance` runs it beside the other languages'.
add_executable(conformance_driver
  c/call.c c/collective.c c/driver.c c/exchange.c c/nodes.c c/ops.c c/pool.c c/store.c)
target_compile_definitions(conformance_driver PRIVATE _GNU_SOURCE)
target_link_libraries(conformance_driver PRIVATE pushmesh)
