find_package(fmt REQUIRED GLOBAL)
find_package(spdlog REQUIRED)
find_package(Threads REQUIRED GLOBAL)

limber_add_library(base PUBLIC fmt::fmt Threads::Threads PRIVATE spdlog::spdlog)
