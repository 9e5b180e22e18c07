# find_package(limber) gives limber::limber, limber::fit and the command as limber::cli.
# The component `torch` adds limber::torch.

include(CMakeFindDependencyMacro)

set(limber_torch_file ${CMAKE_CURRENT_LIST_DIR}/limber-torch-targets.cmake)
set(limber_with_torch FALSE)
if("torch" IN_LIST limber_FIND_COMPONENTS AND EXISTS ${limber_torch_file})
  include(${CMAKE_CURRENT_LIST_DIR}/libtorch.cmake)
  limber_locate_libtorch()
  if(LIMBER_TORCH_ROOT)
    set(limber_with_torch TRUE)
  endif()
endif()

# The libraries are static, so a program links their dependencies too.
find_dependency(cereal)
find_dependency(fmt)
find_dependency(hwy)
find_dependency(PkgConfig)
find_dependency(spdlog)
find_dependency(Threads)
find_dependency(tomlplusplus)
foreach(limber_module sodium xxhash)
  pkg_check_modules(limber_${limber_module} QUIET IMPORTED_TARGET lib${limber_module})
  if(NOT limber_${limber_module}_FOUND)
    set(limber_NOT_FOUND_MESSAGE "Limber needs lib${limber_module}, which pkg-config cannot find")
    set(limber_FOUND FALSE)
    return()
  endif()
endforeach()

include(${CMAKE_CURRENT_LIST_DIR}/limber-targets.cmake)
if(NOT TARGET limber::limber)
  add_library(limber::limber ALIAS limber::runtime)
endif()

if(limber_with_torch AND NOT TARGET limber::torch)
  limber_import_libtorch()
  include(${limber_torch_file})
endif()

foreach(limber_component IN LISTS limber_FIND_COMPONENTS)
  if(TARGET limber::${limber_component})
    set(limber_${limber_component}_FOUND TRUE)
  elseif(limber_FIND_REQUIRED_${limber_component})
    string(CONCAT limber_NOT_FOUND_MESSAGE
           "There is no component ${limber_component}. The component torch needs a Limber that was "
           "built with LibTorch, and that LibTorch's prefix in LIMBER_TORCH_PREFIX.")
    set(limber_FOUND FALSE)
  endif()
endforeach()
