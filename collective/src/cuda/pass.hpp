#pragma once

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

inline constexpr const char* kKernelName = "limber_blend";
inline constexpr unsigned kThreads = 256;
inline constexpr unsigned kMaxBlocks = 1024;
/// A thread takes this many elements at once, and buffers are padded to a multiple with zeros.
inline constexpr unsigned kGroup = 4;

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

/// One pass over a gradient: result = kept·accumulator + coefficient·gradient, with the squared
/// norms of gradient and result.
struct Pass {
  enum class Kind : std::uint32_t {
    kAccumulate,  ///< The result goes to the accumulator.
    kContribute,  ///< It goes to the gradient, and `share` to the tally.
    kAverage,     ///< It is the gradient divided by the tally's weight.
  };

  Kind kind = Kind::kAccumulate;
  bool bfloat16 = false;
  bool accumulated = false;  ///< Whether the accumulator and the tally hold earlier micro-batches.
  unsigned blocks = 0;
  std::uint64_t size = 0;
  std::uint64_t groups = 0;
  void* gradient = nullptr;
  float* accumulator = nullptr;
  const float* norm_factors = nullptr;  ///< What each square counts by, if set. Not padded.
  /// A Share, each block's Σ weight·|micro-batch|², then each block's |result|². The host adds the
  /// blocks up: there are no atomics, so every rank and every run gets the same bits.
  double* tally = nullptr;
  double weight = 0;  ///< Of the micro-batch. If 0, the gradient is not read.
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

/// One thread's part. Squares are doubles, in which they cannot overflow.
LIMBER_ANYWHERE Squares run_thread(const Pass& pass, unsigned block, unsigned thread) {
  const bool average = pass.kind == Pass::Kind::kAverage;
  const double weight = average ? pass.tally[0] : pass.weight;
  const float coefficient =
      average && weight > 0 ? static_cast<float>(1 / weight) : pass.coefficient;
  const bool to_accumulator = pass.kind == Pass::Kind::kAccumulate;
  void* const target = to_accumulator ? pass.accumulator : pass.gradient;

  Squares squares;
  const std::uint64_t stride = std::uint64_t{pass.blocks} * kThreads;
  for (std::uint64_t group = block * kThreads + thread; group < pass.groups; group += stride) {
    Packet<float> values{};
    Packet<float> result{};
    if (weight > 0) values = load(pass.gradient, pass.bfloat16, group);
    if (pass.accumulated) result = load(pass.accumulator, false, group);
    for (unsigned i = 0; i < kGroup; ++i) {
      result.at[i] = fmaf(coefficient, values.at[i], pass.kept * result.at[i]);
    }
    result = store(target, pass.bfloat16 && !to_accumulator, group, result);
    for (unsigned i = 0; i < kGroup; ++i) {
      const std::uint64_t element = group * kGroup + i;
      const double factor =
          pass.norm_factors != nullptr && element < pass.size ? pass.norm_factors[element] : 1;
      squares.gradient += factor * values.at[i] * values.at[i];
      squares.result += factor * result.at[i] * result.at[i];
    }
  }
  return squares;
}

/// For one thread of each block, with the sum over the block's threads.
LIMBER_ANYWHERE void finish_block(const Pass& pass, unsigned block, const Squares& squares) {
  double* const weighted = pass.tally + kShareDoubles;
  weighted[pass.blocks + block] = squares.result;
  if (pass.kind == Pass::Kind::kAverage) return;
  weighted[block] = (pass.accumulated ? weighted[block] : 0) + pass.weight * squares.gradient;
  if (pass.kind == Pass::Kind::kContribute && block == 0) {
    *reinterpret_cast<Share*>(pass.tally) = pass.share;
  }
}

}  // namespace limber::cuda
