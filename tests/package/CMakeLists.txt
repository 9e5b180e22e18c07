# scripts/check-package builds consumer/ outside the checkout. These only give clang-tidy its flags.
add_library(package_consumer OBJECT EXCLUDE_FROM_ALL consumer/fit_only.cpp consumer/trainer.cpp)
target_link_libraries(package_consumer PRIVATE limber::limber limber::fit)
