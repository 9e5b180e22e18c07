find_package(Boost 1.74 REQUIRED CONFIG)
find_package(hwy REQUIRED GLOBAL)
find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(limber_sodium REQUIRED IMPORTED_TARGET libsodium)

limber_add_library(collective PUBLIC limber::base
                   PRIVATE Boost::headers hwy::hwy nlohmann_json::nlohmann_json
                           PkgConfig::limber_sodium)
target_include_directories(limber_collective PRIVATE src)
set_source_files_properties(src/host/portable_math.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
add_subdirectory(src/cuda)
