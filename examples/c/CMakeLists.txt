# Each example checks its own results, so each is also a test.
set(test_properties TIMEOUT 120
    ENVIRONMENT TSAN_OPTIONS=suppressions=${PROJECT_SOURCE_DIR}/tests/cluster/tsan.supp)

# launched_example(NAME RUN_OPTIONS...): a program that `pushmesh run` starts as its workers.
function(launched_example name)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE pushmesh m)
  add_dependencies(${name} pushmesh_cli)
  foreach(transport shm tcp)
    add_test(NAME example.${name}.${transport}
             COMMAND pushmesh_cli run ${ARGN} --transport ${transport} -- ./${name}
             WORKING_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
    set_tests_properties(example.${name}.${transport} PROPERTIES ${test_properties})
  endforeach()
endfunction()

launched_example(allreduce -w 3 -s 1)
launched_example(attention_ffn -w 2 -s 2 --serve ./attention_ffn)
# Its own code has one thread, and mostly multiplies matrices.
target_compile_options(attention_ffn PRIVATE -fno-sanitize=thread)
launched_example(exchange -w 2 -s 1 --serve ./exchange)
launched_example(store -w 2 -s 2)

add_executable(read read.c)
target_link_libraries(read PRIVATE pushmesh)
foreach(transport shm tcp)
  add_test(NAME example.read.${transport}
           COMMAND env PUSHMESH_TRANSPORT=${transport} PUSHMESH_INTERFACE=lo
                   bash -o pipefail -c "./read offer | ./read"
           WORKING_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  set_tests_properties(example.read.${transport} PROPERTIES ${test_properties})
endforeach()

add_executable(dlopen dlopen.c)
target_include_directories(dlopen PRIVATE ${PROJECT_SOURCE_DIR}/capi/include)
target_link_libraries(dlopen PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(dlopen pushmesh)
add_test(NAME example.dlopen COMMAND dlopen $<TARGET_FILE:pushmesh>)
set_tests_properties(example.dlopen PROPERTIES ${test_properties})
