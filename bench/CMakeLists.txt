# The programs behind scripts/bench. As tests they only run at a tiny size, to show that they work.

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
find_package(Gloo REQUIRED)

limber_add_program(balance_trainer SOURCES balance_trainer.cpp LINK limber::limber)
limber_add_program(checkpoint_bench SOURCES checkpoint_bench.cpp LINK limber::limber)
limber_add_program(fit_bench SOURCES fit_bench.cpp ../tests/fit/simulated_clusters.cpp
                   LINK limber::fit limber_tables)
limber_add_program(idle_trainer SOURCES idle_trainer.cpp LINK limber::limber)
limber_add_program(nodes_bench SOURCES nodes_bench.cpp LINK limber::limber MPI::MPI_CXX)
limber_add_program(overhead_bench SOURCES overhead_bench.cpp LINK fashion_mnist_parts)
limber_add_program(resize_trainer SOURCES resize_trainer.cpp LINK limber::limber)
limber_add_program(reduce_bench SOURCES reduce_bench.cpp LINK limber::limber MPI::MPI_CXX gloo)
if(TARGET limber_cuda_headers) # scripts/gpu-check runs these
  limber_add_program(gpu_bench SOURCES gpu_bench.cpp LINK limber::limber limber_cuda_headers)
  limber_add_program(pass_bench SOURCES pass_bench.cpp LINK limber::limber limber_cuda_headers)
endif()

if(LIMBER_BUILD_TESTS)
  foreach(name adapt balance checkpoint fit growth launch network nodes overhead reduce resize step)
    add_test(NAME Benchmark.${name} COMMAND ${PROJECT_SOURCE_DIR}/scripts/bench ${name} --tiny)
    set_tests_properties(Benchmark.${name} PROPERTIES TIMEOUT 600 LABELS bench SKIP_RETURN_CODE 77
                         ENVIRONMENT BENCH_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  endforeach()
endif()

if(TARGET limber::torch)
  limber_add_program(torch_bench SOURCES torch_bench.cpp LINK limber::torch)
  target_include_directories(torch_bench PRIVATE ${PROJECT_SOURCE_DIR}/examples)
  if(LIMBER_BUILD_TESTS AND EXISTS ${LIMBER_TORCH_ROOT}/bin/python)
    add_test(NAME Benchmark.torch COMMAND ${PROJECT_SOURCE_DIR}/scripts/bench torch --tiny)
    set_tests_properties(Benchmark.torch PROPERTIES TIMEOUT 600 LABELS bench ENVIRONMENT
      "BENCH_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY};LIMBER_TORCH_PREFIX=${LIMBER_TORCH_ROOT}")
  elseif(LIMBER_BUILD_TESTS)
    limber_add_missing_torch_test(Benchmark.torch "PyTorch's Python beside LibTorch")
  endif()
endif()

if(TARGET gpt2_parts)
  limber_add_program(quality_trainer SOURCES quality_trainer.cpp LINK gpt2_parts fashion_mnist_parts)
  if(LIMBER_BUILD_TESTS)
    add_test(NAME Benchmark.quality COMMAND ${PROJECT_SOURCE_DIR}/scripts/bench quality --tiny)
    set_tests_properties(Benchmark.quality PROPERTIES TIMEOUT 600 LABELS bench ENVIRONMENT
      "BENCH_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY};LIMBER_TORCH_PREFIX=${LIMBER_TORCH_ROOT}")
  endif()

  limber_add_program(gpt2_bench SOURCES gpt2_bench.cpp LINK gpt2_parts)
  if(LIMBER_BUILD_TESTS AND EXISTS ${LIMBER_TORCH_ROOT}/bin/python)
    add_test(NAME Benchmark.gpt2 COMMAND ${PROJECT_SOURCE_DIR}/scripts/bench gpt2 --tiny)
    set_tests_properties(Benchmark.gpt2 PROPERTIES TIMEOUT 600 LABELS bench ENVIRONMENT
      "BENCH_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY};LIMBER_TORCH_PREFIX=${LIMBER_TORCH_ROOT}")
  elseif(LIMBER_BUILD_TESTS)
    limber_add_missing_torch_test(Benchmark.gpt2 "PyTorch's Python beside LibTorch")
  endif()
endif()
