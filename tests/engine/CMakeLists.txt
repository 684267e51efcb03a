pushmesh_test(engine
  SOURCES conformance_test.cc failure_test.cc flow_test.cc memory_limit_test.cc operand_test.cc
          pacer_test.cc simulation_test.cc
  USES pushmesh_test_team)
