limber_add_tests(weights LINK limber::limber NEEDS limber)

if(TARGET limber::torch)
  add_subdirectory(torch)
else()
  limber_add_missing_torch_test(ModuleWeights.AreBuilt LibTorch)
endif()
