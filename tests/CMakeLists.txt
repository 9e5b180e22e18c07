find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(limber_test_support STATIC ${support_sources})
target_include_directories(limber_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(limber_test_support PUBLIC limber::base GTest::gmock ${CMAKE_DL_LIBS})
target_compile_options(limber_test_support PUBLIC -O0) # halves the time to build the tests
target_compile_definitions(limber_test_support PRIVATE LIMBER_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
limber_set_warnings(limber_test_support)
add_subdirectory(support/ledger)

# Declares <name>_tests from the calling folder's *_test.cpp. NEEDS lists programs that they start.
function(limber_add_tests name)
  cmake_parse_arguments(arg "" "" "SOURCES;LINK;NEEDS" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
  limber_add_program(${name}_tests SOURCES ${sources} ${arg_SOURCES}
                     LINK limber_test_support GTest::gtest_main ${arg_LINK})
  if(arg_NEEDS)
    add_dependencies(${name}_tests ${arg_NEEDS})
  endif()
  gtest_discover_tests(${name}_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES TIMEOUT 600 LABELS ${name})
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
