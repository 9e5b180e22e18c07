#pragma once

#include <functional>
#include <vector>

namespace limber::fitting {

/// Writes the residuals at `x` and, unless it is null, their column-major Jacobian.
using ResidualFunction = std::function<void(const double* x, double* residuals, double* jacobian)>;

struct LeastSquares {
  int num_residuals = 0;
  ResidualFunction evaluate;
  double cost_tolerance = 0;  ///< Stop once a step gains less.
};

/// Moves `x` to a local minimum of the sum of squared residuals, and returns that sum.
double minimise(const LeastSquares& problem, std::vector<double>& x);

/// The shape of a problem's cost around a minimum. J is the Jacobian there, of full rank.
struct Curvature {
  double cost = 0;
  double log_determinant = 0;      ///< Of J'J.
  std::vector<double> covariance;  ///< The inverse of J'J.
  std::vector<double> leverages;   ///< How far each residual decides its own fitted value, 0 to 1.
};

Curvature curvature_at(const LeastSquares& problem, const std::vector<double>& x);

}  // namespace limber::fitting
