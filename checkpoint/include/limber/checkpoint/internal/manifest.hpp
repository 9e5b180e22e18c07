#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "limber/base/error.hpp"

namespace limber {

inline constexpr int kCheckpointFormat = 1;
inline constexpr std::size_t kMaxManifestBytes = std::size_t{16} << 20;

/// The checkpoint is sound, but a later version of Limber wrote it.
class NewerFormat : public Error {
 public:
  using Error::Error;
};

/// A checkpoint's table of contents, as docs/checkpoints.md specifies it.
struct Manifest {
  struct Shard {
    std::string file;
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
    std::uint64_t checksum = 0;
  };
  struct State {
    std::string name;
    std::vector<Shard> shards;  ///< The state is their bytes, in this order.
  };

  std::int64_t step = 0;
  int epoch = 0;
  std::vector<State> states;
  std::int64_t last_finite_step = 0;  ///< As in Snapshot; 0 if it is not known.
};

std::string encode_manifest(const Manifest& manifest);

/// Throws NewerFormat, or an Error that describes the damage.
Manifest decode_manifest(std::string_view text);

/// Puts the checksum line before `body`, which is a JSON object less its opening brace.
std::string seal_manifest(std::string_view body);

}  // namespace limber
