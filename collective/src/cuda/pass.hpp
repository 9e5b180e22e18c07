#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

// The arithmetic of the one kernel, which also compiles for the host.
#ifdef __CUDACC__
#define LIMBER_ANYWHERE __host__ __device__ inline
#else
#define LIMBER_ANYWHERE inline
#endif

namespace limber::cuda {

inline constexpr const char* kKernelName = "limber_weighted_sum";
inline constexpr unsigned kThreads = 256;
inline constexpr unsigned kMaxBlocks = 1024;
/// A thread takes this many elements at once, and buffers are padded to a multiple with zeros.
inline constexpr unsigned kGroup = 4;

constexpr std::uint64_t groups_of(std::uint64_t elements) {
  return (elements + kGroup - 1) / kGroup;
}

constexpr unsigned blocks_for(std::uint64_t groups) {
  const std::uint64_t needed = (groups + kThreads - 1) / kThreads;
  return needed < kMaxBlocks ? static_cast<unsigned>(needed) : kMaxBlocks;
}

/// Summed over the ranks along with the gradient.
struct Share {
  double weight = 0;
  double parts = 0;
  double flags = 0;
  double buffer_id = 0;
  double buffer_id_sqr = 0;
  double serial = 0;  ///< Of the reduction, so that neither a partial sum nor a stale one passes.
};
inline constexpr unsigned kShareDoubles = sizeof(Share) / sizeof(double);

/// One gradient's part of a step's tally. The squares are by block, and the host adds them up:
/// there are no atomics, so every rank and every run gets the same bits.
struct TallyRow {
  Share* share = nullptr;
  double* weighted_squares = nullptr;  ///< Σ weight·|micro-batch|², summed over the ranks too.
  double* mean_squares = nullptr;      ///< |mean|².
};

/// One pass over a gradient: result = kept·accumulator + coefficient·gradient, with the squared
/// norms of gradient and result.
struct Pass {
  enum class Kind : std::uint32_t {
    kAccumulate,  ///< The result goes to the accumulator.
    kContribute,  ///< It goes to the gradient, and `share` to the row.
    kAverage,     ///< It is the gradient divided by the row's weight.
  };

  Kind kind = Kind::kAccumulate;
  bool bfloat16 = false;
  bool accumulated = false;  ///< Whether the accumulator holds earlier micro-batches.
  unsigned blocks = 0;
  std::uint64_t groups = 0;
  void* gradient = nullptr;
  float* accumulator = nullptr;
  double* accumulated_squares = nullptr;  ///< Each block's Σ weight·|micro-batch|² of those.
  const float* norm_factors = nullptr;    ///< What each square counts by, if set.
  TallyRow row;                           ///< Not for kAccumulate.
  double weight = 0;                      ///< Of the micro-batch. If 0, the gradient is not read.
  float kept = 0;
  float coefficient = 0;
  Share share;
};

struct Squares {
  double gradient = 0;
  double result = 0;
};

LIMBER_ANYWHERE float from_bfloat16(std::uint16_t half) {
  const std::uint32_t bits = static_cast<std::uint32_t>(half) << 16;
  float value = 0;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

/// Rounds to nearest, ties to even.
LIMBER_ANYWHERE std::uint16_t to_bfloat16(float value) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof(bits));
  if ((bits & 0x7fffffffU) > 0x7f800000U) return 0x7fc0;  // rounding would carry a NaN to zero
  return static_cast<std::uint16_t>((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

template <class Element>
struct alignas(kGroup * sizeof(Element)) Packet {
  Element at[kGroup];
};

LIMBER_ANYWHERE Packet<float> load(const void* buffer, bool bfloat16, std::uint64_t group) {
  if (!bfloat16) return static_cast<const Packet<float>*>(buffer)[group];
  const Packet<std::uint16_t> halves = static_cast<const Packet<std::uint16_t>*>(buffer)[group];
  Packet<float> values{};
  for (unsigned i = 0; i < kGroup; ++i) values.at[i] = from_bfloat16(halves.at[i]);
  return values;
}

/// Returns the values as they were stored.
LIMBER_ANYWHERE Packet<float> store(void* buffer, bool bfloat16, std::uint64_t group,
                                    Packet<float> values) {
  if (!bfloat16) {
    static_cast<Packet<float>*>(buffer)[group] = values;
    return values;
  }
  Packet<std::uint16_t> halves{};
  for (unsigned i = 0; i < kGroup; ++i) {
    halves.at[i] = to_bfloat16(values.at[i]);
    values.at[i] = from_bfloat16(halves.at[i]);
  }
  static_cast<Packet<std::uint16_t>*>(buffer)[group] = halves;
  return values;
}

/// Σ factor·value². Most GPUs are slow at doubles, so it takes them only where floats overflow.
LIMBER_ANYWHERE double sum_squares(const Packet<float>& values, const Packet<float>& factors) {
  float sum = 0;
  for (unsigned i = 0; i < kGroup; ++i) sum = fmaf(factors.at[i] * values.at[i], values.at[i], sum);
  if (sum <= FLT_MAX) return sum;
  double wide = 0;
  for (unsigned i = 0; i < kGroup; ++i) {
    wide += static_cast<double>(factors.at[i]) * values.at[i] * values.at[i];
  }
  return wide;
}

/// Not if it equals the gradient, as in a lone replica's usual step, which thus moves half the
/// bytes.
LIMBER_ANYWHERE bool writes_result(const Pass& pass, float coefficient) {
  return pass.kind == Pass::Kind::kAccumulate || pass.accumulated || coefficient != 1;
}

/// One thread's part.
LIMBER_ANYWHERE Squares run_thread(const Pass& pass, unsigned block, unsigned thread) {
  const bool average = pass.kind == Pass::Kind::kAverage;
  const double weight = average ? pass.row.share->weight : pass.weight;
  const float coefficient =
      average && weight > 0 ? static_cast<float>(1 / weight) : pass.coefficient;
  const bool reads_gradient = weight > 0;
  const bool to_accumulator = pass.kind == Pass::Kind::kAccumulate;
  const bool writes = writes_result(pass, coefficient);
  void* const target = to_accumulator ? pass.accumulator : pass.gradient;

  Squares squares;
  const std::uint64_t stride = std::uint64_t{pass.blocks} * kThreads;
  for (std::uint64_t group = block * kThreads + thread; group < pass.groups; group += stride) {
    Packet<float> values{};
    Packet<float> result{};
    Packet<float> factors{{1, 1, 1, 1}};
    if (reads_gradient) values = load(pass.gradient, pass.bfloat16, group);
    if (pass.accumulated) result = load(pass.accumulator, false, group);
    if (pass.norm_factors != nullptr) factors = load(pass.norm_factors, false, group);
    for (unsigned i = 0; i < kGroup; ++i) {
      result.at[i] = fmaf(coefficient, values.at[i], pass.kept * result.at[i]);
    }
    if (writes) result = store(target, pass.bfloat16 && !to_accumulator, group, result);
    squares.gradient += sum_squares(values, factors);
    squares.result += sum_squares(result, factors);
  }
  return squares;
}

/// For one thread of each block, with the sum over the block's threads.
LIMBER_ANYWHERE void finish_block(const Pass& pass, unsigned block, const Squares& squares) {
  if (pass.kind != Pass::Kind::kAccumulate) pass.row.mean_squares[block] = squares.result;
  if (pass.kind == Pass::Kind::kAverage) return;
  const double so_far =
      (pass.accumulated ? pass.accumulated_squares[block] : 0) + pass.weight * squares.gradient;
  if (pass.kind == Pass::Kind::kAccumulate) {
    pass.accumulated_squares[block] = so_far;
    return;
  }
  pass.row.weighted_squares[block] = so_far;
  if (block == 0) *pass.row.share = pass.share;
}

}  // namespace limber::cuda
