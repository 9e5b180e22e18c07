#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace fashion {

inline constexpr int kPixels = 28 * 28;
inline constexpr int kClasses = 10;

struct Batch {
  std::vector<float> pixels;  ///< Standardised, one image after another.
  std::vector<std::uint8_t> labels;
};

/// Fashion-MNIST, read from IDX files that may be gzipped. It is a limber::Dataset.
class Images {
 public:
  /// `part` is "train" or "t10k". With `limit`, only that many images are used.
  Images(const std::filesystem::path& folder, const std::string& part,
         std::optional<std::int64_t> limit = {});

  [[nodiscard]] std::int64_t size() const { return std::ssize(labels_); }
  [[nodiscard]] Batch fetch(std::span<const std::int64_t> indices) const;

 private:
  std::vector<std::uint8_t> labels_;
  std::vector<std::uint8_t> pixels_;
};

}  // namespace fashion
