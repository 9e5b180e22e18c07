#include "limber/checkpoint/tensor_views.hpp"

#include <algorithm>

#include "limber/base/internal/check.hpp"
#include "limber/checkpoint/internal/tensor_state.hpp"
#include "limber/checkpoint/state.hpp"

namespace limber {
namespace {

constexpr std::size_t kMaxLabelBytes = 64 << 10;

void expect_tensor_state(bool holds) {
  if (!holds) throw Error("it was not saved by TensorViews or a TorchModel");
}

template <class Number>
Number read_number(cereal::BinaryInputArchive& archive) {
  Number number = 0;
  archive(number);
  return number;
}

// cereal would allocate whatever length another kind of state happens to spell.
std::string read_label(cereal::BinaryInputArchive& archive) {
  const auto length = read_number<std::uint64_t>(archive);
  expect_tensor_state(length <= kMaxLabelBytes);
  std::string label(length, '\0');
  archive(cereal::binary_data(label.data(), length));
  return label;
}

}  // namespace

void TensorViews::add_bytes(const std::string& name, std::span<std::byte> memory,
                            const std::vector<std::int64_t>& shape, std::string_view dtype) {
  const std::string shown = quote_name(name);
  // The job would save it, and then be unable to resume.
  if (in_use_) throw UsageError(fmt::format("tensor {} must be added before job.track", shown));
  const std::optional<Dtype> known = dtype_with_file_name(dtype);
  if (!known) {
    throw UsageError(fmt::format("tensor {} has the unknown dtype {}", shown, quote_name(dtype)));
  }
  const TensorInfo tensor{name, *known, shape};
  require_storable({tensor});
  std::string label = label_of(tensor);
  require(label.size() <= kMaxLabelBytes, "a tensor's name", shown, "be shorter");
  require(std::ranges::find(views_, name, &View::name) == views_.end(), "a tensor's name", shown,
          "differ from the others");
  if (memory.size() != tensor.bytes()) {
    throw UsageError(fmt::format("tensor {} takes {} bytes, but its memory has {}",
                                 quote_name(label), tensor.bytes(), memory.size()));
  }
  views_.push_back(
      {name, std::move(label), {reinterpret_cast<char*>(memory.data()), memory.size()}});
}

void TensorViews::save(std::ostream& out) const {
  in_use_ = true;
  cereal::BinaryOutputArchive archive(out);
  archive(kTensorStateFormat, std::uint64_t{views_.size()});
  for (const View& view : views_) {
    archive(view.label, std::uint64_t{view.memory.size()},
            cereal::binary_data(view.memory.data(), view.memory.size()));
  }
}

void TensorViews::load(std::istream& in) {
  in_use_ = true;
  cereal::BinaryInputArchive archive(in);
  expect_tensor_state(read_number<std::uint32_t>(archive) == kTensorStateFormat);
  auto left = read_number<std::uint64_t>(archive);
  for (const View& view : views_) {
    if (left-- == 0) throw Error(fmt::format("it lacks tensor {}", quote_name(view.label)));
    if (const std::string saved = read_label(archive); saved != view.label) {
      throw Error(fmt::format("it has tensor {}, but the program {}", quote_name(saved),
                              quote_name(view.label)));
    }
    expect_tensor_state(read_number<std::uint64_t>(archive) == view.memory.size());
    archive(cereal::binary_data(view.memory.data(), view.memory.size()));
  }
  if (left > 0) {
    throw Error(fmt::format("the program lacks tensor {}", quote_name(read_label(archive))));
  }
}

}  // namespace limber
