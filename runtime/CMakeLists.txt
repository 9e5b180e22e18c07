limber_add_library(runtime PUBLIC limber::base limber::checkpoint limber::metrics
                   PRIVATE nlohmann_json::nlohmann_json)
add_library(limber::limber ALIAS limber_runtime)
