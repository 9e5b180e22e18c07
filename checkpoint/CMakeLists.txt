find_package(cereal REQUIRED GLOBAL)
find_package(nlohmann_json REQUIRED GLOBAL)
# Debian ships no CMake package for xxHash.
find_path(LIMBER_XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_library(LIMBER_XXHASH_LIBRARY xxhash REQUIRED)

limber_add_library(checkpoint PUBLIC limber::base cereal::cereal
                   PRIVATE nlohmann_json::nlohmann_json ${LIMBER_XXHASH_LIBRARY})
target_include_directories(limber_checkpoint SYSTEM PRIVATE ${LIMBER_XXHASH_INCLUDE_DIR})
