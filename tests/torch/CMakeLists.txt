if(NOT TARGET limber::torch)
  limber_add_missing_torch_test(Torch.IsBuilt LibTorch)
  return()
endif()

limber_add_tests(torch SOURCES ../cluster/fixtures.cpp ../cluster/hosts.cpp
                 LINK limber::torch)
if(TARGET limber_cuda_headers AND NOT EXISTS ${LIMBER_TORCH_ROOT}/lib/libtorch_cuda.so)
  add_dependencies(torch_tests stand_in_torch_cuda stand_in_nccl)
endif()
if(TARGET fashion_conv)
  add_dependencies(torch_tests fashion_conv)
endif()
