pushmesh_test(store
  SOURCES consistency_test.cc rules_test.cc snapshot_test.cc table.cc table_test.cc
  USES pushmesh_test_job)
target_compile_definitions(store_test PRIVATE FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/snapshots"
                                              COMMAND="$<TARGET_FILE:pushmesh_cli>")
add_dependencies(store_test pushmesh_cli)

pushmesh_test(store_simulation SOURCES simulation_test.cc USES pushmesh_test_team)

pushmesh_test(store_replication
  SOURCES replication_test.cc ../survival/world.cc
  USES pushmesh_test_team pushmesh_control_simulation)
