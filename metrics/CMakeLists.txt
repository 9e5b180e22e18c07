find_package(nlohmann_json REQUIRED GLOBAL)

limber_add_library(metrics PUBLIC limber::base PRIVATE nlohmann_json::nlohmann_json)
