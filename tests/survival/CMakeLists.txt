pushmesh_test(survival
  SOURCES barrier_test.cc blame_test.cc simulation_test.cc world.cc
  USES pushmesh_test_team pushmesh_control_simulation)
