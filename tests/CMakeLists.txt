find_package(GTest REQUIRED)
include(GoogleTest)
add_compile_options(${PUSHMESH_QUICK_COMPILE})

set(folders base memory kernels wire transport monitor cluster support engine collective survival
            capi rma store gpu rdma bench conformance cpp fuzz)
if(PUSHMESH_SANITIZE STREQUAL "thread")
  # These run on one thread, so that sanitizer has nothing to find.
  list(REMOVE_ITEM folders memory wire monitor collective rma survival)
endif()
foreach(folder IN LISTS folders)
  add_subdirectory(${folder})
endforeach()
