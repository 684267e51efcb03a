if(NOT PUSHMESH_CUDA_INCLUDE)
  pushmesh_layer(cuda SOURCES without_cuda.cc USES pushmesh_memory)
  return()
endif()

# Machine code for A100 and H100 and their kin; the driver compiles the PTX for any other GPU.
set(image ${CMAKE_CURRENT_BINARY_DIR}/kernel_image)
add_custom_command(
  OUTPUT ${image}.c
  COMMAND ${PUSHMESH_NVCC} -fatbin -std=c++17 -ccbin ${CMAKE_CXX_COMPILER}
          -allow-unsupported-compiler -fmad=false -ftz=false -prec-div=true
          "$<$<BOOL:${PUSHMESH_WERROR}>:-Werror=all-warnings>"
          -gencode arch=compute_75,code=compute_75 -gencode arch=compute_75,code=sm_80
          -gencode arch=compute_75,code=sm_90 -I${PROJECT_SOURCE_DIR}/core
          -isystem ${PUSHMESH_CUDA_INCLUDE} ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu -o ${image}.fatbin
  COMMAND ${CMAKE_COMMAND} -DINPUT=${image}.fatbin -DOUTPUT=${image}.c -DNAME=pushmesh_kernel_image
          -P ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
  DEPENDS kernels.cu elements.cuh launches.h ../kernels/element_list.h
  COMMENT "Compiling the GPU kernels"
  COMMAND_EXPAND_LISTS VERBATIM)

pushmesh_layer(cuda
  SOURCES primary_context.cc deferred_free.cc driver.cc gpu.cc gpus.cc streams.cc ${image}.c
  USES pushmesh_kernels ${CMAKE_DL_LIBS})
target_include_directories(pushmesh_cuda SYSTEM PRIVATE ${PUSHMESH_CUDA_INCLUDE})
