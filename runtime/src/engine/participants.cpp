#include "engine/participants.hpp"

namespace limber {
namespace {

template <class Kind>
void append(std::vector<std::weak_ptr<Kind>>& handles, const std::shared_ptr<Kind>& added) {
  std::erase_if(handles, [](const auto& handle) { return handle.expired(); });
  handles.push_back(added);
}

}  // namespace

GradientsCore& core_of(Gradients& gradients) {
  return *gradients.core_;
}

void Participants::add(const std::shared_ptr<GradientsCore>& gradients) {
  append(gradients_, gradients);
}

void Participants::add(const std::shared_ptr<StepCompanion>& companion) {
  append(companions_, companion);
}

void Participants::add(const std::shared_ptr<StepEngine>& loader) {
  const std::int64_t id = loaders_.empty() ? 1 : loaders_.rbegin()->first + 1;
  std::erase_if(loaders_, [](const auto& entry) { return entry.second.expired(); });
  loaders_[id] = loader;
}

std::uint64_t Participants::gradient_bytes() const {
  std::uint64_t bytes = 0;
  for_each_gradients([&](const GradientsCore& each) { bytes += each.buffer->bytes(); });
  return bytes;
}

std::optional<void*> Participants::device_stream() const {
  for (const auto& handle : gradients_) {
    const auto gradients = handle.lock();
    if (gradients && gradients->options.device == Device::kCuda) return gradients->options.stream;
  }
  return std::nullopt;
}

void Participants::roll_back() {
  states_.roll_back();
  for_each_companion([](StepCompanion& companion) { companion.roll_back(); });
}

}  // namespace limber
