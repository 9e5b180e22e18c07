find_package(Boost 1.74 REQUIRED CONFIG)
find_package(tomlplusplus REQUIRED)

limber_add_library(runtime
  PUBLIC limber::base limber::checkpoint limber::collective limber::metrics
  PRIVATE limber::fit Boost::headers hwy::hwy nlohmann_json::nlohmann_json
          tomlplusplus::tomlplusplus)
# Highway includes bulk_copy.cpp again, by name, for each instruction set.
target_include_directories(limber_runtime PRIVATE src)
add_library(limber::limber ALIAS limber_runtime)
