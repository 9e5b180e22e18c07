// Fits a model with nothing but limber::fit, and prints its prediction in milliseconds.

#include <cmath>
#include <iostream>
#include <limber/fit/fit.hpp>

int main() {
  limber::ProfileTable table;
  for (const int batch : {10, 20, 40, 80}) {
    table[{.local_bsz = batch}] = {.optim_count = 1000, .optim_step_time = 10.0 + batch};
  }
  const limber::ThroughputModel model = limber::fit_model(table).model;
  std::cout << std::lround(1000 * model.optim_step_time({}, 30)) << '\n';
}
