#pragma once

// LibTorch's archives as bytes that are the same on every rank and in every launch. Its own files
// hold parameters' addresses, in a hash table's order, and take a compiler to read.

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty_strided.h>
#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <unordered_map>

#include "serial.hpp"
#include "tensors.hpp"

namespace limber {

// An archive shows its contents to nobody. An explicit instantiation may name a private member.
template <class Archive, torch::jit::Module Archive::* Member>
struct ContentsAccess {
  friend torch::jit::Module& contents_of(Archive& archive) { return archive.*Member; }
};
torch::jit::Module& contents_of(torch::serialize::InputArchive& archive);
torch::jit::Module& contents_of(torch::serialize::OutputArchive& archive);
template struct ContentsAccess<torch::serialize::InputArchive,
                               &torch::serialize::InputArchive::module_>;
template struct ContentsAccess<torch::serialize::OutputArchive,
                               &torch::serialize::OutputArchive::module_>;

inline bool is_empty(torch::serialize::OutputArchive& archive) {
  return contents_of(archive)._ivalue()->slots().empty();
}

inline std::set<std::string> keys_of(torch::serialize::OutputArchive& archive) {
  std::set<std::string> keys;
  for (const auto& each : contents_of(archive).type()->getAttributes()) keys.insert(each.getName());
  return keys;
}

inline bool holds_only_scalars(torch::serialize::OutputArchive& archive) {
  bool only = true;
  c10::IValue(contents_of(archive)._ivalue()).visit([&](const c10::IValue& value) {
    only =
        only && !(value.isTensor() && value.toTensor().defined() && value.toTensor().numel() > 1);
    return false;
  });
  return only;
}

/// What the writer and the reader of one stream must agree on.
struct CodecContext {
  enum class Entry : std::uint8_t { kArchive, kTensor, kText, kPickled };

  /// As LibTorch's optimizers name a parameter.
  static std::string address_of(const at::Tensor& parameter) {
    return std::to_string(reinterpret_cast<std::size_t>(parameter.unsafeGetTensorImpl()));
  }

  Job& job;
  at::Device device;                     ///< The model's.
  std::vector<at::Tensor> parameters{};  ///< Their addresses are written as their places here.
};

class ArchiveWriter {
 public:
  ArchiveWriter(const CodecContext& context, std::ostream& out) : context_(context), out_(out) {
    for (std::int64_t at = 0; at < std::ssize(context.parameters); ++at) {
      places_.emplace(CodecContext::address_of(context.parameters[at]), at);
    }
  }

  void write(torch::serialize::OutputArchive& archive) { write(*contents_of(archive)._ivalue()); }

  /// Of any type and shape, dense or sparse. One that has been written before takes no room.
  void write(const at::Tensor& tensor) {
    const auto [entry, is_new] = numbers_.emplace(tensor.unsafeGetTensorImpl(), written_.size());
    archive_(entry->second);
    if (!is_new) return;
    written_.push_back(tensor);
    archive_(tensor.defined());
    if (!tensor.defined()) return;
    archive_(tensor.sizes().vec(), tensor.is_sparse());
    if (tensor.is_sparse()) {
      archive_(tensor.is_coalesced());
      write(tensor._indices());
      write(tensor._values());
      return;
    }
    const at::Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
    archive_(dense.strides().vec(), dense.scalar_type(), dense.device() == context_.device);
    save_tensor(context_.job, dense, out_);
  }

 private:
  using Entry = CodecContext::Entry;

  [[nodiscard]] std::int64_t place_of(const std::string& text) const {
    const auto found = places_.find(text);
    return found == places_.end() ? -1 : found->second;
  }

  void write_text(const std::string& text) {
    const std::int64_t place = place_of(text);
    place < 0 ? archive_(place, text) : archive_(place);
  }

  void write(const c10::ivalue::Object& object) {
    const auto name_of = [type = object.type()](std::size_t at) {
      return type->getAttributeName(at);
    };
    std::vector<std::size_t> order(object.slots().size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](std::size_t at) { return place_of(name_of(at)); });
    archive_(std::uint64_t{order.size()});
    for (const std::size_t at : order) {
      write_text(name_of(at));
      write_entry(object.getSlot(at));
    }
  }

  void write_entry(const c10::IValue& value) {
    if (value.isObject()) {
      archive_(Entry::kArchive);
      write(value.toObjectRef());
    } else if (value.isTensor()) {
      archive_(Entry::kTensor);
      write(value.toTensor());
    } else if (value.isString()) {
      archive_(Entry::kText);
      write_text(value.toStringRef());
    } else {
      std::vector<at::Tensor> tensors;
      const std::vector<char> pickled = torch::jit::pickle(value, &tensors);
      archive_(Entry::kPickled, pickled, std::uint64_t{tensors.size()});
      for (const at::Tensor& tensor : tensors) write(tensor);
    }
  }

  CodecContext context_;
  std::ostream& out_;
  cereal::BinaryOutputArchive archive_{out_};
  std::unordered_map<std::string, std::int64_t> places_;
  std::unordered_map<const void*, std::uint64_t> numbers_;
  std::vector<at::Tensor> written_;  // so that no other tensor gets the address of one
};

class ArchiveReader {
 public:
  ArchiveReader(const CodecContext& context, std::istream& in) : context_(context), in_(in) {}

  torch::serialize::InputArchive read_archive() {
    torch::serialize::OutputArchive built = read_entries();
    torch::serialize::InputArchive archive;
    contents_of(archive) = contents_of(built);
    return archive;
  }

  at::Tensor read_tensor() {
    const auto number = read<std::uint64_t>(archive_);
    if (number != tensors_.size()) return tensors_.at(number);
    tensors_.emplace_back();
    if (!read<bool>(archive_)) return {};
    const auto sizes = read<std::vector<std::int64_t>>(archive_);
    at::Tensor tensor = read<bool>(archive_) ? read_sparse(sizes) : read_dense(sizes);
    tensors_[number] = tensor;
    return tensor;
  }

 private:
  using Entry = CodecContext::Entry;

  at::Tensor read_sparse(at::IntArrayRef sizes) {
    const bool coalesced = read<bool>(archive_);
    const at::Tensor indices = read_tensor();
    const at::Tensor values = read_tensor();
    return at::_sparse_coo_tensor_unsafe(indices, values, sizes,
                                         values.options().layout(at::kSparse), coalesced);
  }

  at::Tensor read_dense(at::IntArrayRef sizes) {
    const auto strides = read<std::vector<std::int64_t>>(archive_);
    const at::TensorOptions options(read<at::ScalarType>(archive_));
    const at::Device device = read<bool>(archive_) ? context_.device : at::kCPU;
    at::Tensor tensor = at::empty_strided(sizes, strides, options.device(device));
    load_tensor(context_.job, tensor, in_);
    return tensor;
  }

  std::string read_text() {
    const auto place = read<std::int64_t>(archive_);
    return place < 0 ? read<std::string>(archive_)
                     : CodecContext::address_of(context_.parameters.at(place));
  }

  c10::IValue read_pickled() {
    const auto pickled = read<std::vector<char>>(archive_);
    std::vector<at::Tensor> tensors;
    for (auto left = read<std::uint64_t>(archive_); left > 0; --left) {
      tensors.push_back(read_tensor());
    }
    return torch::jit::unpickle(pickled.data(), pickled.size(), torch::jit::TypeResolver(),
                                tensors);
  }

  torch::serialize::OutputArchive read_entries() {
    torch::serialize::OutputArchive built;
    for (auto left = read<std::uint64_t>(archive_); left > 0; --left) {
      const std::string key = read_text();
      const auto entry = read<Entry>(archive_);
      if (entry == Entry::kArchive) {
        torch::serialize::OutputArchive inner = read_entries();
        built.write(key, inner);
      } else if (entry == Entry::kTensor) {
        built.write(key, read_tensor(), /*is_buffer=*/true);
      } else {
        built.write(key, entry == Entry::kText ? c10::IValue(read_text()) : read_pickled());
      }
    }
    return built;
  }

  CodecContext context_;
  std::istream& in_;
  cereal::BinaryInputArchive archive_{in_};
  std::vector<at::Tensor> tensors_;
};

}  // namespace limber
