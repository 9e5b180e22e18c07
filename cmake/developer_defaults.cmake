# Settings for a build of Limber itself. A project that embeds Limber gets none of them.

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# A conda compiler must get its own environment's headers, rather than the system's.
cmake_path(GET CMAKE_CXX_COMPILER PARENT_PATH compiler_folder)
if(EXISTS ${compiler_folder}/../conda-meta)
  cmake_path(GET compiler_folder PARENT_PATH conda_prefix)
  list(APPEND CMAKE_PREFIX_PATH ${conda_prefix})
endif()

find_program(LIMBER_CCACHE ccache)
if(LIMBER_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${LIMBER_CCACHE})
endif()

if(LIMBER_SANITIZE)
  add_compile_options(-fsanitize=${LIMBER_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${LIMBER_SANITIZE})
endif()
