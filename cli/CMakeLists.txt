find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
limber_add_program(limber SOURCES ${sources}
                   LINK limber::runtime limber::checkpoint limber::fit CLI11::CLI11
                        nlohmann_json::nlohmann_json)
set_source_files_properties(src/main.cpp PROPERTIES
                            COMPILE_DEFINITIONS LIMBER_VERSION="${PROJECT_VERSION}")
# Parsing runs once, and optimising CLI11 would more than double the file's time to build.
set_source_files_properties(src/parse.cpp PROPERTIES COMPILE_OPTIONS -O0)
add_executable(limber::cli ALIAS limber)
