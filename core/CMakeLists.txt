# A folder uses only folders listed before it.
foreach(layer base memory kernels cuda wire transport transfer monitor cluster engine ops node)
  add_subdirectory(${layer})
endforeach()
