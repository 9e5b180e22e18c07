// docs/tutorial.md: the loop before it uses Limber.

#include <cstdio>
#include <numeric>

#include "line.hpp"

int main() {
  const Points points{.first = 0, .count = 1000};
  Line line;
  std::vector<float> grads(2);
  std::vector<std::int64_t> indices(10);

  for (int epoch = 0; epoch < 3; ++epoch) {
    for (std::int64_t first = 0; first < points.size(); first += 10) {
      std::iota(indices.begin(), indices.end(), first);
      line.backward(points.fetch(indices), grads);
      line.update(grads, 0.02);
    }
    std::printf("epoch %d: y = %.3fx + %.3f\n", epoch, line.slope, line.intercept);
  }
}
