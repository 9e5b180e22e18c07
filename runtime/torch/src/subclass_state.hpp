#pragma once

// The state of an optimizer that the trainer has derived: what its save() writes, and what it keeps
// in state(), through each entry's serialize().

#include <ATen/ops/zeros_like.h>
#include <c10/util/ScopeExit.h>
#include <torch/optim/optimizer.h>

#include <functional>
#include <optional>
#include <ranges>

#include "archive_codec.hpp"
#include "moment_scaling.hpp"
#include "optimizer_kinds.hpp"

namespace limber {

template <class Object>
std::string class_of(const Object& object) {
  return c10::demangle(typeid(object).name());
}

/// Nothing if its class does not override serialize().
template <class Object>
std::optional<torch::serialize::OutputArchive> archive_of(const Object& object) {
  torch::serialize::OutputArchive archive;
  try {
    object.serialize(archive);
  } catch (const c10::Error& error) {
    if (!is_missing_override(error)) throw;
    return std::nullopt;
  }
  return archive;
}

class SubclassState {
 public:
  SubclassState(CodecContext context, torch::optim::Optimizer& optimizer)
      : context_(std::move(context)), optimizer_(optimizer) {}

  /// Throws if a restart is sure to lose something. Otherwise says what it may lose, as the end of
  /// a sentence about the optimizer.
  [[nodiscard]] std::optional<std::string> check_savable() const {
    torch::serialize::OutputArchive own;
    optimizer_.save(own);
    if (is_empty(own)) {
      require_savable_entries();
      if (!optimizer_.state().empty()) return std::nullopt;
      return "saves nothing; if it keeps anything from step to step, override its save and load, "
             "or a restart will lose that";
    }
    if (const Entry* entry = unsavable_entry(); entry != nullptr && holds_only_scalars(own)) {
      return fmt::format(
          "saves only scalars, and its {} in state() cannot be saved; unless its load makes those "
          "entries, the job will not resume, so override their two serialize methods",
          class_of(*entry));
    }
    std::optional<std::string> doubt;
    const std::set<std::string> libtorchs{"param_groups", "pytorch_version", "state"};
    if (keys_of(own) != libtorchs) return doubt;
    kinds::with_kind_of(optimizer_, [&]<class Kind>(Kind /*kind*/) {
      doubt = fmt::format(
          "saves only what {} does; if members of its own change from step to step, add them in "
          "its save and load, or a restart will lose them. Any key of its own ends this warning",
          Kind::kName);
    });
    return doubt;
  }

  void save(std::ostream& out) const {
    cereal::BinaryOutputArchive archive(out);
    ArchiveWriter writer(context_, out);
    torch::serialize::OutputArchive own;
    optimizer_.save(own);
    if (is_empty(own)) require_savable_entries();
    writer.write(own);
    for (const at::Tensor& parameter : context_.parameters) {
      const auto* entry = find_state<Entry>(optimizer_, parameter);
      auto fields = entry == nullptr ? std::nullopt : archive_of(*entry);
      archive(entry != nullptr, fields.has_value());
      if (fields) writer.write(*fields);
    }
  }

  /// With `spare_options`, the optimizer's load() sees only copies of the groups' options. `sparse`
  /// are the parameters whose gradients it expects to be so.
  void load(std::istream& in, bool spare_options, std::span<const at::Tensor> sparse) {
    const std::streampos start = in.tellg();
    if (try_load(in, spare_options)) return;
    make_entries(sparse);
    in.seekg(start);
    if (!try_load(in, spare_options)) refuse("it left a parameter without one");
  }

 private:
  using Entry = torch::optim::OptimizerParamState;

  [[nodiscard]] const Entry* unsavable_entry() const {
    for (const auto& [parameter, entry] : optimizer_.state()) {
      if (entry && !archive_of(*entry)) return entry.get();
    }
    return nullptr;
  }

  // Of an optimizer whose save() writes nothing.
  void require_savable_entries() const {
    const Entry* entry = unsavable_entry();
    if (entry == nullptr) return;
    throw UsageError(fmt::format(
        "the optimizer {} keeps a {} in state(), which cannot be saved; override its two "
        "serialize methods, or the optimizer's save and load",
        class_of(optimizer_), class_of(*entry)));
  }

  // False if state() lacks an entry to load into.
  bool try_load(std::istream& in, bool spare_options) {
    cereal::BinaryInputArchive archive(in);
    ArchiveReader reader(context_, in);
    torch::serialize::InputArchive own = reader.read_archive();
    const auto load_own = [&] { optimizer_.load(own); };
    if (!own.keys().empty()) spare_options ? with_copied_groups(load_own) : load_own();
    bool whole = true;
    for (const at::Tensor& parameter : context_.parameters) {
      const bool existed = read<bool>(archive);
      if (!existed) optimizer_.state().erase(parameter.unsafeGetTensorImpl());
      auto* entry = find_state<Entry>(optimizer_, parameter);
      if (read<bool>(archive)) {
        torch::serialize::InputArchive fields = reader.read_archive();
        if (entry != nullptr) entry->serialize(fields);
        whole = whole && entry != nullptr;
      } else if (existed && entry == nullptr) {
        throw Error(fmt::format(
            "the optimizer {} had entries in state() that have no serialize methods, and its load "
            "did not put them back; override those methods for a new job, or let load make the "
            "entries to go on with this one",
            class_of(optimizer_)));
      }
    }
    return whole;
  }

  void with_copied_groups(const std::function<void()>& action) {
    auto groups = optimizer_.param_groups();
    optimizer_.param_groups().swap(groups);
    const auto put_back = c10::make_scope_exit([&] { optimizer_.param_groups().swap(groups); });
    action();
  }

  // Only the optimizer can make an entry of its type, so it takes a step, which is then undone.
  void make_entries(std::span<const at::Tensor> sparse) {
    const PlainArithmetic plain;
    std::vector<std::function<void()>> undo;
    const auto undo_all = c10::make_scope_exit([&] {
      for (const auto& each : std::views::reverse(undo)) each();
    });
    for (const at::Tensor& parameter : context_.parameters) {
      undo.emplace_back([parameter, values = parameter.clone(), gradient = parameter.grad(),
                         trained = parameter.requires_grad()] {
        parameter.copy_(values).set_requires_grad(trained);
        parameter.mutable_grad() = gradient;
      });
      parameter.set_requires_grad(true);
      parameter.mutable_grad() = at::zeros_like(parameter);
    }
    for (const at::Tensor& table : sparse) {
      if (!table.grad().defined()) continue;
      table.grad().narrow(0, 0, 1).fill_(1);  // an empty gradient might be passed over
      table.mutable_grad() = table.grad().to_sparse(1);
    }
    try {
      with_copied_groups([this] { optimizer_.step(); });
    } catch (const c10::Error& error) {
      refuse(error.msg());
    }
  }

  [[noreturn]] void refuse(const std::string& reason) const {
    throw Error(
        fmt::format("a trial step of {} was to make its entries of state(), but {}; override "
                    "the optimizer's save and load",
                    class_of(optimizer_), reason));
  }

  CodecContext context_;
  torch::optim::Optimizer& optimizer_;
};

}  // namespace limber
