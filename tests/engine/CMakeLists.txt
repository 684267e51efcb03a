pushmesh_test(engine
  SOURCES conformance_test.cc failure_test.cc flow_test.cc memory_limit_test.cc operand_test.cc
          pacer_test.cc simulation_test.cc
  USES pushmesh_test_team)

# Sanitizers have an operator new of their own.
if(NOT PUSHMESH_SANITIZE)
  pushmesh_test(departure SOURCES ../capi/allocator.cc departure_test.cc USES pushmesh_test_team)
endif()
