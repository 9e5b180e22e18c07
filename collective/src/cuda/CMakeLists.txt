# The GPU path. It needs the toolkit's headers and nvcc to build, and links nothing of it: the
# driver and NCCL are loaded when a trainer asks for a GPU.

set(LIMBER_CUDA AUTO CACHE STRING "Build the GPU path: ON, OFF, or AUTO if the toolkit is found")
set_property(CACHE LIMBER_CUDA PROPERTY STRINGS AUTO ON OFF)
set(LIMBER_CUDA_ARCHITECTURES "75;80;90" CACHE STRING
    "Compute capabilities to compile for; the driver translates the last for newer GPUs")

if(LIMBER_CUDA)
  find_package(CUDAToolkit 12 QUIET)
  find_path(LIMBER_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
endif()
if(NOT (LIMBER_CUDA AND CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE
        AND LIMBER_NCCL_INCLUDE_DIR))
  if(LIMBER_CUDA AND NOT LIMBER_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "LIMBER_CUDA is ${LIMBER_CUDA}, but needs the CUDA toolkit 12 or later "
                        "(CUDAToolkit_ROOT) and nccl.h (LIMBER_NCCL_INCLUDE_DIR)")
  endif()
  message(STATUS "GPU path: off")
  target_sources(limber_collective PRIVATE no_cuda.cpp)
  return()
endif()
# Each nvcc refuses a g++ that is newer than itself.
execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -E -std=c++17 -x cu /dev/null
                RESULT_VARIABLE refused OUTPUT_QUIET ERROR_QUIET)
if(refused)
  set(why "nvcc does not work with the g++ on PATH; name an older one in NVCC_CCBIN")
  if(NOT LIMBER_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "LIMBER_CUDA is ${LIMBER_CUDA}, but ${why}")
  endif()
  message(STATUS "GPU path: off, since ${why}")
  target_sources(limber_collective PRIVATE no_cuda.cpp)
  return()
endif()
message(STATUS "GPU path: on, with CUDA ${CUDAToolkit_VERSION}")

list(TRANSFORM LIMBER_CUDA_ARCHITECTURES REPLACE "^(.+)$" "-gencode=arch=compute_\\1,code=sm_\\1"
     OUTPUT_VARIABLE targets)
list(GET LIMBER_CUDA_ARCHITECTURES -1 newest)
set(image ${CMAKE_CURRENT_BINARY_DIR}/kernel.fatbin)
add_custom_command(
  OUTPUT ${image} DEPENDS kernel.cu pass.hpp VERBATIM COMMAND_EXPAND_LISTS
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --fatbin -std=c++17 ${targets}
          -gencode=arch=compute_${newest},code=compute_${newest}
          $<$<BOOL:${LIMBER_WERROR}>:--Werror=all-warnings>
          -o ${image} ${CMAKE_CURRENT_SOURCE_DIR}/kernel.cu)
add_custom_target(limber_kernel DEPENDS ${image})

add_dependencies(limber_collective limber_kernel)
target_sources(limber_collective PRIVATE communicator.cpp context.cpp device_reducer.cpp gpu.cpp
                                         kernel_image.cpp libraries.cpp tally.cpp)
target_link_libraries(limber_collective PRIVATE ${CMAKE_DL_LIBS})
set(headers ${CUDAToolkit_INCLUDE_DIRS} ${LIMBER_NCCL_INCLUDE_DIR})
list(TRANSFORM headers PREPEND -idirafter OUTPUT_VARIABLE header_flags)
set_source_files_properties(communicator.cpp context.cpp device_reducer.cpp gpu.cpp libraries.cpp
                            tally.cpp TARGET_DIRECTORY limber_collective
                            PROPERTIES COMPILE_OPTIONS "${header_flags}")
set_source_files_properties(kernel_image.cpp TARGET_DIRECTORY limber_collective PROPERTIES
                            OBJECT_DEPENDS ${image}
                            COMPILE_DEFINITIONS LIMBER_KERNEL_IMAGE="${image}")

# For the tests, the benchmark and the example, which exist if this does.
add_library(limber_cuda_headers INTERFACE)
target_include_directories(limber_cuda_headers SYSTEM INTERFACE ${headers})
target_include_directories(limber_cuda_headers INTERFACE ${CMAKE_CURRENT_SOURCE_DIR}/..)
