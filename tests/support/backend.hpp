#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <filesystem>
#include <string>

#include "gpu/stand_in/controls.hpp"
#include "support/process.hpp"

namespace limber::test {

/// Where a test's ranks compute. The stand-in for CUDA and NCCL is in tests/gpu/stand_in.
enum class Backend : std::uint8_t { kCpu, kStandIn, kDevice };

/// For INSTANTIATE_TEST_SUITE_P. scripts/gpu-check picks tests by these names.
std::string name_of_backend(const testing::TestParamInfo<Backend>& info);

/// Holds the stand-ins under the names of the libraries that they stand in for.
std::filesystem::path stand_in_folder();

/// Asks in a fork, since the test's own process must not start CUDA.
int count_gpus();

/// What the ranks of one launch need, with their temporary files under `scratch`.
Environment gpu_environment(const Scratch& scratch, Environment environment = {});

/// In a rank, before it touches CUDA. `gpus` is what count_gpus() gave, for Backend::kDevice.
void enter_backend(Backend backend, int rank, int replicas, int gpus);

/// In a rank that runs on the stand-in.
StandIn& stand_in();

}  // namespace limber::test
