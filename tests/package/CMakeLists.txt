# scripts/check-package builds consumer/ outside the checkout. These only give clang-tidy its flags.
add_library(package_consumer OBJECT EXCLUDE_FROM_ALL consumer/fit_only.cpp consumer/trainer.cpp)
target_link_libraries(package_consumer PRIVATE limber::limber limber::fit)
if(TARGET limber::torch)
  add_library(package_torch_user OBJECT EXCLUDE_FROM_ALL consumer/torch_user.cpp)
  target_link_libraries(package_torch_user PRIVATE limber::torch)
endif()
