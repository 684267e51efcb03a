# The programs that compare.py runs beside `pushmesh bench`.
set(PUSHMESH_MPICC "" CACHE STRING "Open MPI's mpicc, to build the MPI benchmark peers with")

add_library(bench_timing STATIC timing.c)
target_include_directories(bench_timing PUBLIC ${PROJECT_SOURCE_DIR}/capi/cli)
target_compile_definitions(bench_timing PRIVATE _GNU_SOURCE)

add_library(bench_peer OBJECT peer.c)
target_link_libraries(bench_peer PUBLIC bench_timing)

foreach(program memcpy_peer socket_peer)
  add_executable(${program} ${program}.c)
  target_link_libraries(${program} PRIVATE bench_peer)
endforeach()

foreach(program idle_node instructions many_workers)
  add_executable(${program} ${program}.c)
  target_include_directories(${program} PRIVATE ${PROJECT_SOURCE_DIR}/examples/c)
  target_link_libraries(${program} PRIVATE pushmesh)
endforeach()

add_custom_target(bench_programs DEPENDS pushmesh_cli memcpy_peer socket_peer idle_node
                                         many_workers)

# FindMPI would cache its first answer, and so keep the old MPI after a change of mpicc.
if(PUSHMESH_MPICC)
  foreach(question incdirs link)
    execute_process(COMMAND ${PUSHMESH_MPICC} --showme:${question} OUTPUT_VARIABLE answer
                    COMMAND_ERROR_IS_FATAL ANY)
    separate_arguments(mpi_${question} UNIX_COMMAND "${answer}")
  endforeach()
  foreach(program mpi_peer mpi_collective)
    add_executable(${program} ${program}.c)
    target_include_directories(${program} SYSTEM PRIVATE ${mpi_incdirs})
    target_link_libraries(${program} PRIVATE bench_timing ${mpi_link})
    add_dependencies(bench_programs ${program})
  endforeach()
  target_link_libraries(mpi_peer PRIVATE bench_peer)
endif()
