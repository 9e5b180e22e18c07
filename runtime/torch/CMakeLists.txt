if(NOT LIMBER_TORCH)
  return()
elseif(NOT LIMBER_TORCH_ROOT AND LIMBER_TORCH STREQUAL "AUTO")
  message(STATUS "LibTorch was not found, so limber::torch is not built")
  return()
elseif(NOT LIMBER_TORCH_ROOT)
  message(FATAL_ERROR "LIMBER_TORCH is ${LIMBER_TORCH}, but lib/libtorch_cpu.so is under none of "
                      "LIMBER_TORCH_PREFIX, Torch_DIR's prefix and CMAKE_PREFIX_PATH")
endif()
message(STATUS "Building limber::torch with the LibTorch in ${LIMBER_TORCH_ROOT}")

limber_import_libtorch()

limber_add_library(torch PUBLIC limber::limber limber::libtorch PRIVATE limber::fit)
