if(NOT TARGET limber_cuda_headers)
  limber_add_missing_test(Gpu.IsBuilt gpu "the CUDA toolkit and nccl.h")
  return()
endif()

# Each has the name of the library that it stands in for, in a folder of its own.
function(limber_add_stand_in name version)
  add_library(stand_in_${name} SHARED stand_in/${name}.cpp)
  set_target_properties(stand_in_${name} PROPERTIES OUTPUT_NAME ${name} SOVERSION ${version}
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_in)
  target_link_libraries(stand_in_${name} PRIVATE limber_cuda_headers ${ARGN})
  target_compile_options(stand_in_${name} PRIVATE -O1)
  limber_set_warnings(stand_in_${name})
endfunction()
limber_add_stand_in(cuda 1)
limber_add_stand_in(nccl 2 stand_in_cuda)
if(TARGET limber::torch)
  limber_add_stand_in(torch_cuda 0 stand_in_cuda limber::libtorch)
  # Beside the real one it works only as scripts/gpu-check loads it, in that one's place.
  if(EXISTS ${LIMBER_TORCH_ROOT}/lib/libtorch_cuda.so)
    set_target_properties(stand_in_torch_cuda PROPERTIES EXCLUDE_FROM_ALL ON)
  endif()
endif()

set(programs)
foreach(program cublas_regression gpu_bench pass_bench)
  if(TARGET ${program})
    list(APPEND programs ${program})
  endif()
endforeach()
limber_add_tests(gpu SOURCES fixture.cpp LINK limber::limber limber::fit limber_cuda_headers
                 NEEDS stand_in_cuda stand_in_nccl ${programs})
target_include_directories(gpu_tests PRIVATE ${PROJECT_SOURCE_DIR}/runtime/src)

find_package(CUDAToolkit REQUIRED QUIET)
target_compile_definitions(gpu_tests PRIVATE
  LIMBER_DRIVER_STUB="${CUDAToolkit_LIBRARY_DIR}/stubs/libcuda.so")
