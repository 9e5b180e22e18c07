find_package(CLI11 REQUIRED)
find_package(Eigen3 REQUIRED NO_MODULE)
find_package(ZLIB REQUIRED)

# The benchmarks train the same model on the same data.
add_library(fashion_mnist_parts STATIC fashion_mnist/images.cpp fashion_mnist/mlp.cpp
            fashion_mnist/arguments.cpp)
target_include_directories(fashion_mnist_parts PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(fashion_mnist_parts PUBLIC limber::limber
                      PRIVATE CLI11::CLI11 Eigen3::Eigen ZLIB::ZLIB)
limber_set_warnings(fashion_mnist_parts)

# Eigen picks its instructions when it is compiled. Only this file uses them. Tuned for
# Zen 3, g++ 12 makes its matrix product a third slower.
option(LIMBER_EXAMPLES_NATIVE "Compile the examples' maths for this processor" ON)
if(LIMBER_EXAMPLES_NATIVE)
  set(native -march=native -mtune=generic -Wno-uninitialized
             $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  set_source_files_properties(fashion_mnist/mlp.cpp PROPERTIES COMPILE_OPTIONS "${native}")
endif()
if(LIMBER_SANITIZE) # unoptimised Eigen is too slow to reach the accuracy that the tests ask for
  set_property(SOURCE fashion_mnist/mlp.cpp fashion_mnist/images.cpp APPEND
               PROPERTY COMPILE_OPTIONS -O2 -fno-sanitize=all)
endif()

limber_add_program(fashion_mnist SOURCES fashion_mnist/main.cpp LINK fashion_mnist_parts)
limber_add_program(stream SOURCES stream/main.cpp LINK limber::limber)
limber_add_program(char_lm SOURCES char_lm/main.cpp char_lm/corpus.cpp char_lm/model.cpp
                   LINK limber::limber CLI11::CLI11)

limber_add_program(tutorial_plain SOURCES tutorial/plain.cpp)
foreach(name elastic evaluated adaptive)
  limber_add_program(tutorial_${name} SOURCES tutorial/${name}.cpp LINK limber::limber)
endforeach()

if(TARGET limber_cuda_headers)
  find_package(CUDAToolkit REQUIRED QUIET)
  if(TARGET CUDA::cublas)
    limber_add_program(cublas_regression SOURCES cublas/main.cpp
                       LINK limber::limber CUDA::cublas CUDA::cudart)
  endif()
endif()

if(TARGET limber::torch)
  limber_add_program(fashion_conv SOURCES fashion_conv/main.cpp
                     LINK limber::torch fashion_mnist_parts)

  # The benchmark times the same step.
  find_package(nlohmann_json REQUIRED)
  add_library(gpt2_parts STATIC gpt2/config.cpp gpt2/model.cpp gpt2/token_file.cpp gpt2/training.cpp)
  target_include_directories(gpt2_parts PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(gpt2_parts PUBLIC limber::torch PRIVATE nlohmann_json::nlohmann_json)
  limber_set_warnings(gpt2_parts)
  limber_add_program(gpt2 SOURCES gpt2/main.cpp gpt2/arguments.cpp gpt2/model_folder.cpp
                     LINK gpt2_parts CLI11::CLI11)
endif()
