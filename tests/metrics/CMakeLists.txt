find_package(nlohmann_json REQUIRED)

limber_add_tests(metrics LINK limber::metrics nlohmann_json::nlohmann_json)
