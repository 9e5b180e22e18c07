find_package(cereal REQUIRED GLOBAL)
find_package(nlohmann_json REQUIRED GLOBAL)
# Debian ships no CMake package for xxHash.
find_package(PkgConfig REQUIRED)
pkg_check_modules(limber_xxhash REQUIRED IMPORTED_TARGET libxxhash)

limber_add_library(checkpoint PUBLIC limber::base cereal::cereal
                   PRIVATE nlohmann_json::nlohmann_json PkgConfig::limber_xxhash)
