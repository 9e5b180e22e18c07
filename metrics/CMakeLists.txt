find_package(nlohmann_json REQUIRED GLOBAL)
find_package(Boost 1.74 REQUIRED CONFIG)
find_package(Threads REQUIRED)

limber_add_library(metrics
  PUBLIC limber::base
  PRIVATE nlohmann_json::nlohmann_json Boost::headers Threads::Threads ${CMAKE_DL_LIBS})

# NVTX is only headers, so a program built with it needs neither a driver nor a CUDA library.
option(LIMBER_NVTX "Emit NVTX ranges if the CUDA toolkit's headers are found" ON)
find_path(LIMBER_NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h
          HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_PATH ENV CUDA_HOME
          PATHS /usr/local/cuda PATH_SUFFIXES include)
if(LIMBER_NVTX AND LIMBER_NVTX_INCLUDE_DIR)
  message(STATUS "NVTX ranges: on, from ${LIMBER_NVTX_INCLUDE_DIR}")
  set_source_files_properties(src/nvtx.cpp PROPERTIES COMPILE_DEFINITIONS LIMBER_HAS_NVTX
                              COMPILE_OPTIONS "-idirafter${LIMBER_NVTX_INCLUDE_DIR}")
else()
  message(STATUS "NVTX ranges: off")
endif()
