#pragma once

// Everything that a trainer needs.

#include "limber/base/error.hpp"
#include "limber/checkpoint/tensor_views.hpp"
#include "limber/runtime/data_loader.hpp"
#include "limber/runtime/eval_loader.hpp"
#include "limber/runtime/gpu.hpp"
#include "limber/runtime/gradients.hpp"
#include "limber/runtime/job.hpp"
#include "limber/runtime/run.hpp"
#include "limber/runtime/step_driver.hpp"
