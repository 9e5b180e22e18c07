limber_add_tests(fit_cli LINK limber::runtime limber::checkpoint nlohmann_json::nlohmann_json
                 NEEDS limber)
