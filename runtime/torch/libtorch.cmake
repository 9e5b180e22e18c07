# Finds LibTorch without TorchConfig.cmake, which would bring its prefix's fmt and protobuf along.

# Sets LIMBER_TORCH_ROOT to the folder that holds LibTorch's include/ and lib/, if there is one.
# Call it before looking for other packages.
macro(limber_locate_libtorch)
  set(limber_torch_hints ${LIMBER_TORCH_PREFIX} $ENV{LIMBER_TORCH_PREFIX} ${Torch_ROOT})
  if(Torch_DIR)
    list(APPEND limber_torch_hints ${Torch_DIR}/../../..)
  endif()
  string(REPLACE ":" ";" limber_path_variable "$ENV{CMAKE_PREFIX_PATH}")
  foreach(limber_prefix IN LISTS CMAKE_PREFIX_PATH limber_path_variable)
    # torch.utils.cmake_prefix_path names share/cmake.
    list(APPEND limber_torch_hints ${limber_prefix} ${limber_prefix}/../..)
  endforeach()
  find_path(LIMBER_TORCH_ROOT lib/libtorch_cpu.so PATHS ${limber_torch_hints} NO_DEFAULT_PATH
            DOC "LibTorch's prefix")

  # A conda prefix has a fmt of its own, which another prefix's spdlog cannot use.
  if(EXISTS ${LIMBER_TORCH_ROOT}/lib/cmake/fmt AND NOT EXISTS ${LIMBER_TORCH_ROOT}/include/spdlog)
    cmake_path(SET limber_prefix NORMALIZE ${LIMBER_TORCH_ROOT})
    string(REGEX REPLACE "/$" "" limber_prefix ${limber_prefix})
    list(APPEND CMAKE_IGNORE_PREFIX_PATH ${limber_prefix})
  endif()
endmacro()

# Declares limber::libtorch from LIMBER_TORCH_ROOT. Needs the target fmt::fmt.
function(limber_import_libtorch)
  set(root ${LIMBER_TORCH_ROOT})

  # Only LibTorch's own headers, and the fmt that Limber was built with rather than the prefix's.
  set(headers ${CMAKE_CURRENT_BINARY_DIR}/libtorch-include)
  file(MAKE_DIRECTORY ${headers})
  foreach(folder ATen c10 caffe2 torch)
    file(CREATE_LINK ${root}/include/${folder} ${headers}/${folder} SYMBOLIC)
  endforeach()
  get_target_property(fmt_headers fmt::fmt INTERFACE_INCLUDE_DIRECTORIES)
  list(GET fmt_headers 0 fmt_headers)
  file(CREATE_LINK ${fmt_headers}/fmt ${headers}/fmt SYMBOLIC)

  set(first ${root}/lib/libtorch_cpu.so ${root}/lib/libc10.so ${root}/lib/libtorch.so)
  # A program names no symbol of these, but without them it has no CUDA tensors.
  foreach(library libtorch_cuda.so libc10_cuda.so)
    if(EXISTS ${root}/lib/${library})
      list(APPEND first ${root}/lib/${library})
    endif()
  endforeach()
  list(JOIN first "," first)

  add_library(limber::libtorch INTERFACE IMPORTED GLOBAL)
  target_include_directories(limber::libtorch
                             INTERFACE ${headers} ${headers}/torch/csrc/api/include)
  # LibTorch is built with g++, and Clang 18 began to mangle some of its templates differently.
  set(new_clang $<AND:$<COMPILE_LANG_AND_ID:CXX,Clang>,$<VERSION_GREATER:$<CXX_COMPILER_VERSION>,18>>)
  target_compile_options(limber::libtorch INTERFACE $<${new_clang}:-fclang-abi-compat=17>)
  target_link_options(limber::libtorch INTERFACE
                      "LINKER:--push-state,--no-as-needed,${first},--pop-state"
                      "LINKER:-rpath,${root}/lib"
                      "LINKER:--allow-shlib-undefined") # it may need its prefix's newer libstdc++
endfunction()
