add_executable(cluster_node cluster_node.cc)
target_link_libraries(cluster_node PRIVATE pushmesh_cluster)

add_library(pushmesh_control_simulation STATIC simulation.cc)
target_include_directories(pushmesh_control_simulation PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(pushmesh_control_simulation PRIVATE -O1)
target_link_libraries(pushmesh_control_simulation PUBLIC pushmesh_cluster)

pushmesh_test(cluster
  SOURCES admission_test.cc status_poller_test.cc live.cc live_test.cc messages_test.cc regroup_test.cc
          resume_test.cc simulation_test.cc token_test.cc
  USES pushmesh_control_simulation fake_hosts)
target_compile_definitions(cluster_test PRIVATE CLUSTER_NODE="$<TARGET_FILE:cluster_node>")
add_dependencies(cluster_test cluster_node)
