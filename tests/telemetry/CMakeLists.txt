find_package(nlohmann_json REQUIRED)

limber_add_tests(telemetry LINK limber_test_ledger nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS}
                 NEEDS limber ledger_trainer fake_profiler)
target_include_directories(telemetry_tests PRIVATE ${PROJECT_SOURCE_DIR}/runtime/src)
target_link_options(telemetry_tests PRIVATE LINKER:--wrap=rename) # a disk that blocks or is full

add_library(fake_profiler SHARED fake_profiler.cpp)
limber_set_warnings(fake_profiler)
set_target_properties(fake_profiler PROPERTIES NO_SONAME ON
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
target_link_options(fake_profiler PRIVATE LINKER:-soname,libcuda.so.1)
if(LIMBER_NVTX_INCLUDE_DIR)
  target_compile_options(fake_profiler PRIVATE "-idirafter${LIMBER_NVTX_INCLUDE_DIR}")
endif()
