#include "least_squares.hpp"

#include <ceres/tiny_solver.h>

namespace limber::fitting {
namespace {

// The interface that Ceres's TinySolver asks for.
struct TinyFunction {
  using Scalar = double;
  enum { NUM_RESIDUALS = Eigen::Dynamic, NUM_PARAMETERS = Eigen::Dynamic };

  [[nodiscard]] int NumResiduals() const { return problem.num_residuals; }
  [[nodiscard]] int NumParameters() const { return num_parameters; }
  bool operator()(const double* x, double* residuals, double* jacobian) const {
    problem.evaluate(x, residuals, jacobian);
    return true;
  }

  const LeastSquares& problem;
  int num_parameters;
};

}  // namespace

double minimise(const LeastSquares& problem, std::vector<double>& x) {
  const TinyFunction function{problem, static_cast<int>(x.size())};
  ceres::TinySolver<TinyFunction> solver;
  solver.options.max_num_iterations = 30;
  solver.options.function_tolerance = problem.cost_tolerance;
  solver.options.initial_trust_region_radius = 100;
  Eigen::VectorXd solution = Eigen::Map<Eigen::VectorXd>(x.data(), function.num_parameters);
  const double cost = 2 * solver.Solve(function, &solution).final_cost;
  x.assign(solution.begin(), solution.end());
  return cost;
}

Curvature curvature_at(const LeastSquares& problem, const std::vector<double>& x) {
  const Eigen::Index size = std::ssize(x);
  Eigen::VectorXd residuals(problem.num_residuals);
  Eigen::MatrixXd jacobian(problem.num_residuals, size);
  problem.evaluate(x.data(), residuals.data(), jacobian.data());

  const Eigen::MatrixXd normal = jacobian.transpose() * jacobian;
  const Eigen::LDLT<Eigen::MatrixXd> factors(normal);
  const Eigen::MatrixXd inverse = factors.solve(Eigen::MatrixXd::Identity(size, size));
  const Eigen::VectorXd leverages = (jacobian * inverse).cwiseProduct(jacobian).rowwise().sum();
  return {residuals.squaredNorm(),
          factors.vectorD().array().log().sum(),
          {inverse.data(), inverse.data() + inverse.size()},
          {leverages.begin(), leverages.end()}};
}

}  // namespace limber::fitting
