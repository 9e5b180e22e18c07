#include "engine/participants.hpp"

#include "engine/step_engine.hpp"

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

std::int64_t Participants::add(const std::string& name, const std::shared_ptr<StepEngine>& loader) {
  const std::int64_t id = loaders_.empty() ? 1 : loaders_.rbegin()->first + 1;
  loaders_.erase(std::exchange(loader_ids_[name], id));
  loaders_[id] = loader;
  return id;
}

bool Participants::has_loader(const std::string& name) const {
  const auto found = loader_ids_.find(name);
  return found != loader_ids_.end() && loader(found->second) != nullptr;
}

std::shared_ptr<StepEngine> Participants::loader(std::int64_t id) const {
  const auto found = loaders_.find(id);
  return found == loaders_.end() ? nullptr : found->second.lock();
}

void Participants::note_busy(const std::string& name) {
  busy_.insert(*loaders_.find(loader_ids_.at(name)));
}

void Participants::for_each_busy_loader(
    const std::function<void(std::int64_t id, StepEngine&)>& action) {
  std::erase_if(busy_, [&](const auto& entry) {
    const auto each = entry.second.lock();
    if (!each || !each->busy()) return true;
    action(entry.first, *each);
    return false;
  });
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

void Participants::enter_loop() const {
  for_each_companion([](StepCompanion& companion) { companion.enter_loop(); });
}

void Participants::roll_back() {
  states_.roll_back();
  for_each_companion([](StepCompanion& companion) { companion.roll_back(); });
}

}  // namespace limber
