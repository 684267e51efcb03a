# Language levels, warnings and sanitizers for every target.
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

find_program(PUSHMESH_CCACHE ccache)
if(PUSHMESH_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_C_COMPILER_LAUNCHER ${PUSHMESH_CCACHE})
  set(CMAKE_CXX_COMPILER_LAUNCHER ${PUSHMESH_CCACHE})
endif()

add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers)
# Clang blames the caller of std::stable_sort and its kin for what libstdc++ 12 uses inside them.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wno-deprecated-declarations>)
if(PUSHMESH_WERROR)
  add_compile_options(-Werror)
endif()
# GCC compiles a quarter faster if it collects no garbage below 1 GB. Only the tests and the
# sanitizers' builds take this, since users may compile on many cores with little memory.
set(PUSHMESH_QUICK_COMPILE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:--param=ggc-min-heapsize=1048576>)

if(PUSHMESH_SANITIZE)
  # UBSan's checks take twice as long to compile with -O1, which the tests do not win back.
  if(PUSHMESH_SANITIZE MATCHES undefined)
    set(level -Og)
  else()
    set(level -O1)
  endif()
  add_compile_options(-fsanitize=${PUSHMESH_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer ${level} -g1 -D_GLIBCXX_ASSERTIONS
                      ${PUSHMESH_QUICK_COMPILE})
  add_link_options(-fsanitize=${PUSHMESH_SANITIZE})
endif()
