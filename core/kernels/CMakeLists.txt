pushmesh_layer(kernels SOURCES combine.cc reduce_pool.cc pack.cc targets.cc USES pushmesh_memory)

# add_loops(TARGET FLAGS...): loops.cc for one instruction set, which targets.cc must test for.
function(add_loops target)
  set(loops pushmesh_loops_${target})
  add_library(${loops} OBJECT loops.cc)
  target_include_directories(${loops} PRIVATE
                             $<TARGET_PROPERTY:pushmesh_kernels,INCLUDE_DIRECTORIES>)
  target_compile_definitions(${loops} PRIVATE PUSHMESH_TARGET=${target})
  # A fused multiply-add rounds once where other processors round twice.
  target_compile_options(${loops} PRIVATE ${ARGN} -fno-fast-math -ffp-contract=off)
  set_target_properties(${loops} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  target_sources(pushmesh_kernels PRIVATE $<TARGET_OBJECTS:${loops}>)
endfunction()

add_loops(baseline)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_loops(avx2 -mavx2 -mf16c)
  add_loops(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
