# How Limber's libraries and programs are declared.

function(limber_set_warnings target)
  # Option structs are filled with designated initialisers that leave out their defaults.
  set(flags -Wall -Wextra -Wconversion -Wshadow -Wno-sign-conversion
            -Wno-missing-field-initializers)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    list(APPEND flags -Wno-restrict) # GCC 12 raises it on plain std::string concatenation
  endif()
  if(LIMBER_WERROR)
    list(APPEND flags -Werror)
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
endfunction()

# Declares limber::<name> from the calling folder's include/ and src/.
function(limber_add_library name)
  cmake_parse_arguments(arg "" "" "PUBLIC;PRIVATE" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS src/*.cpp src/*/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/src/cuda/[^/]*$") # that room adds its own, given a toolkit
  add_library(limber_${name} STATIC ${sources})
  add_library(limber::${name} ALIAS limber_${name})
  set_target_properties(limber_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON EXPORT_NAME ${name})
  target_compile_features(limber_${name} PUBLIC cxx_std_20)
  target_include_directories(limber_${name}
                             PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
  # These are only headers, so users of the installed library need not have them.
  list(TRANSFORM arg_PRIVATE REPLACE "^(Boost::headers|nlohmann_json::nlohmann_json)$"
       "$<BUILD_INTERFACE:\\1>")
  target_link_libraries(limber_${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
  limber_set_warnings(limber_${name})
endfunction()

function(limber_add_program name)
  cmake_parse_arguments(arg "" "" "SOURCES;LINK" ${ARGN})
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LINK})
  limber_set_warnings(${name})
endfunction()

# Stands in for tests that cannot be built: it is skipped, or fails with LIMBER_REQUIRE_TOOLS=1.
function(limber_add_missing_test name label what)
  add_test(NAME ${name} COMMAND sh -c [[echo "$0" && test "$LIMBER_REQUIRE_TOOLS" != 1 && exit 77]]
           "needs ${what}")
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 LABELS ${label})
endfunction()

function(limber_add_missing_torch_test name what)
  limber_add_missing_test(${name} torch
                          "${what}: configure with LIMBER_TORCH_PREFIX=$(scripts/torch-env)")
endfunction()
