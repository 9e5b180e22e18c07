find_package(Boost 1.74 REQUIRED)
find_package(tomlplusplus REQUIRED)

limber_add_library(runtime
  PUBLIC limber::base limber::checkpoint limber::collective limber::metrics
  PRIVATE limber::fit Boost::headers nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus)
add_library(limber::limber ALIAS limber_runtime)
