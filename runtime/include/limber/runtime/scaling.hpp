#pragma once

#include <functional>

namespace limber {

struct ScalingInput {
  double scale = 1;     ///< This step's global batch ÷ the reference batch.
  double gain = 1;      ///< The steps at the reference batch that this step is worth.
  double progress = 0;  ///< The sum of the gains of all earlier steps.
  /// Where `scaling::adam()` leaves its mark. A rule that wraps another passes its input on.
  bool* scales_moments = nullptr;
};

/// Gives the factor for a learning rate that was tuned at the reference batch size.
using ScalingRule = std::function<double(const ScalingInput&)>;

namespace scaling {

/// The gain. For SGD, with or without momentum.
ScalingRule adascale();
/// For Adam, AdamW and RMSprop: the gain's square root, and moments that age by the gain.
/// `TorchModel::update` does both; docs/libtorch.md shows an optimizer of your own how to.
ScalingRule adam();
/// The gain's square root alone.
ScalingRule adascale_sqrt();
/// The scale.
ScalingRule linear();
/// The scale's square root.
ScalingRule square_root();
/// The scale's square root, after a linear warm-up of scale × `warmup_steps` of progress.
ScalingRule legw(double warmup_steps);

}  // namespace scaling
}  // namespace limber
