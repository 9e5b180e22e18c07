find_package(CLI11 REQUIRED)
find_package(Iconv REQUIRED)
find_package(nlohmann_json REQUIRED)

# A library, though not an installed one, since fit_bench and the tests link it too.
file(GLOB table_sources CONFIGURE_DEPENDS src/tables/*.cpp)
add_library(limber_tables STATIC ${table_sources})
target_include_directories(limber_tables PUBLIC src)
target_link_libraries(limber_tables PUBLIC limber::base limber::metrics PRIVATE Iconv::Iconv)
limber_set_warnings(limber_tables)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(REMOVE_ITEM sources ${table_sources})
limber_add_program(limber SOURCES ${sources}
                   LINK limber_tables limber::runtime limber::checkpoint limber::fit CLI11::CLI11
                        nlohmann_json::nlohmann_json)
set_source_files_properties(src/main.cpp PROPERTIES
                            COMPILE_DEFINITIONS LIMBER_VERSION="${PROJECT_VERSION}")
# Parsing runs once, and optimising CLI11 would more than double the file's time to build.
set_source_files_properties(src/commands/parse.cpp PROPERTIES COMPILE_OPTIONS -O0)
add_executable(limber::cli ALIAS limber)
