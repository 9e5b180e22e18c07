#include "fashion_mnist/images.hpp"

#include <fmt/format.h>
#include <zlib.h>

#include <algorithm>
#include <limber/base/error.hpp>
#include <memory>

namespace fashion {
namespace {

// Of the training images' pixels, from 0 to 255.
constexpr float kMean = 72.94F;
constexpr float kDeviation = 90.02F;

class IdxFile {
 public:
  IdxFile(const std::filesystem::path& path, std::uint32_t dimensions)
      : path_(exists(path) ? path.string() : path.string() + ".gz"),
        file_(gzopen(path_.c_str(), "rbe"), gzclose) {
    if (!file_) fail("cannot be opened; install dataset-fashion-mnist, or pass --data");
    if (read_number() != 0x800 + dimensions) fail("is not an IDX file of the expected kind");
    count_ = read_number();
    for (std::uint32_t side = 1; side < dimensions; ++side) {
      if (read_number() != 28) fail("does not hold images of 28 by 28 pixels");
    }
  }

  [[nodiscard]] std::int64_t count() const { return count_; }

  // In pieces, so that a damaged count cannot ask for more memory than the file fills.
  std::vector<std::uint8_t> read(std::size_t total) {
    std::vector<std::uint8_t> bytes;
    while (bytes.size() < total) {
      const auto piece = static_cast<int>(std::min<std::size_t>(total - bytes.size(), 64 << 20));
      bytes.resize(bytes.size() + piece);
      if (gzread(file_.get(), &bytes[bytes.size() - piece], piece) != piece)
        fail("is cut short or damaged");
    }
    return bytes;
  }

  [[noreturn]] void fail(std::string_view problem) const {
    throw limber::UsageError(fmt::format("{} {}", path_, problem));
  }

 private:
  std::uint32_t read_number() {
    std::uint32_t number = 0;
    for (const std::uint8_t byte : read(4)) number = number << 8 | byte;
    return number;
  }

  std::string path_;
  std::unique_ptr<gzFile_s, decltype(&gzclose)> file_;
  std::int64_t count_ = 0;
};

}  // namespace

Images::Images(const std::filesystem::path& folder, const std::string& part,
               std::optional<std::int64_t> limit) {
  IdxFile labels(folder / (part + "-labels-idx1-ubyte"), 1);
  IdxFile images(folder / (part + "-images-idx3-ubyte"), 3);
  if (images.count() != labels.count()) images.fail("does not hold one image for each label");
  const std::int64_t count = limit.value_or(labels.count());
  if (count < 0 || count > labels.count()) {
    throw limber::UsageError(
        fmt::format("--train-samples is {}, but must be from 1 to {}", count, labels.count()));
  }
  labels_ = labels.read(count);
  pixels_ = images.read(count * kPixels);
  if (std::ranges::any_of(labels_, [](int label) { return label >= kClasses; })) {
    labels.fail("holds a label above 9");
  }
}

Batch Images::fetch(std::span<const std::int64_t> indices) const {
  Batch batch;
  batch.pixels.resize(indices.size() * kPixels);
  batch.labels.reserve(indices.size());
  float* out = batch.pixels.data();
  for (const std::int64_t index : indices) {
    const std::uint8_t* image = &pixels_[index * kPixels];
    out = std::transform(image, image + kPixels, out, [](std::uint8_t pixel) {
      return (static_cast<float>(pixel) - kMean) * (1 / kDeviation);
    });
    batch.labels.push_back(labels_[index]);
  }
  return batch;
}

}  // namespace fashion
