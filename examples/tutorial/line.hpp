#pragma once

// The data and the model of docs/tutorial.md: points near y = 2x + 1, and a line to fit to them.

#include <cstdint>
#include <span>
#include <vector>

struct Point {
  float x, y;
};

/// Points number `first` to `first + count`, each made from its number alone.
struct Points {
  std::int64_t first, count;

  std::int64_t size() const { return count; }
  std::vector<Point> fetch(std::span<const std::int64_t> indices) const {
    std::vector<Point> batch;
    batch.reserve(indices.size());
    for (const std::int64_t index : indices) {
      const float x = static_cast<float>((first + index) * 37 % 101 - 50) / 50;
      const float noise = static_cast<float>((first + index) * 7 % 11 - 5) / 10;
      batch.push_back({x, 2 * x + 1 + noise});
    }
    return batch;
  }
};

struct Line {
  float slope = 0, intercept = 0;

  float error(Point point) const { return slope * point.x + intercept - point.y; }

  /// The sum of the squared errors.
  double loss(std::span<const Point> batch) const {
    double sum = 0;
    for (const Point point : batch) sum += error(point) * error(point);
    return sum;
  }

  /// Writes the gradient of the mean squared error.
  void backward(std::span<const Point> batch, std::span<float> gradient) const {
    gradient[0] = gradient[1] = 0;
    for (const Point point : batch) {
      const float share = 2 * error(point) / static_cast<float>(batch.size());
      gradient[0] += share * point.x;
      gradient[1] += share;
    }
  }

  void update(std::span<const float> gradient, double rate) {
    slope -= static_cast<float>(rate) * gradient[0];
    intercept -= static_cast<float>(rate) * gradient[1];
  }

  void serialize(auto& archive) { archive(slope, intercept); }
};
