# pushmesh_unity(TARGET): compiles its files in batches, so that the standard library and fmt are read
# and instantiated once for each batch. Their private names must therefore differ. A file that has
# options of its own is still compiled alone.
function(pushmesh_unity target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${PUSHMESH_UNITY} UNITY_BUILD_BATCH_SIZE 14)
  # GCC takes an included source for a header, in which an anonymous namespace would be a mistake.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
endfunction()

# pushmesh_layer(NAME SOURCES ... [USES ...]): one folder of the core, as a static library.
function(pushmesh_layer name)
  cmake_parse_arguments(arg "" "" "SOURCES;USES" ${ARGN})
  add_library(pushmesh_${name} STATIC ${arg_SOURCES})
  target_include_directories(pushmesh_${name} PUBLIC ${PROJECT_SOURCE_DIR}/core
                                                     ${PROJECT_SOURCE_DIR}/capi/include)
  target_link_libraries(pushmesh_${name} PUBLIC ${arg_USES})
  set_target_properties(pushmesh_${name} PROPERTIES CXX_VISIBILITY_PRESET hidden
                                                    VISIBILITY_INLINES_HIDDEN ON)
  pushmesh_unity(pushmesh_${name})
endfunction()

# pushmesh_test(NAME SOURCES ... [USES ...] [ENVIRONMENT VARIABLE=VALUE]): a GoogleTest program called
# NAME_test.
function(pushmesh_test name)
  cmake_parse_arguments(arg "" "ENVIRONMENT" "SOURCES;USES" ${ARGN})
  add_executable(${name}_test ${arg_SOURCES})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name}_test PRIVATE ${arg_USES} GTest::gmock GTest::gtest_main)
  # Optimizing test bodies, or checking them for undefined behaviour, multiplies their build time.
  target_compile_options(${name}_test PRIVATE -O0 -fno-sanitize=undefined)
  pushmesh_unity(${name}_test)
  if(arg_ENVIRONMENT)
    string(REPLACE "=" "=set:" setting ${arg_ENVIRONMENT})
    set(more ENVIRONMENT_MODIFICATION ${setting})
  else()
    set(more ENVIRONMENT_MODIFICATION PUSHMESH_TOKEN_FILE=set:${PROJECT_BINARY_DIR}/token)
  endif()
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES TIMEOUT 300 ${more}
                       ENVIRONMENT TSAN_OPTIONS=suppressions=${PROJECT_SOURCE_DIR}/tests/cluster/tsan.supp)
endfunction()
