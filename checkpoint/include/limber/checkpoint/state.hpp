#pragma once

#include <cereal/archives/binary.hpp>
#include <cereal/types/string.hpp>
#include <cereal/types/vector.hpp>
#include <istream>
#include <ostream>

namespace limber {

/// A type with `save(std::ostream&)` and `load(std::istream&)`. Any other state goes through
/// cereal, whose `save` and `load` are templates that would accept a stream too.
template <class T>
concept StreamState = requires(T& state, std::ostream& out, std::istream& in) {
  state.save(out);
  state.load(in);
} && !requires(T& state, cereal::BinaryOutputArchive& archive) { state.save(archive); };

namespace detail {

template <class T>
void save_state(T& state, std::ostream& out) {
  if constexpr (StreamState<T>) {
    state.save(out);
  } else {
    cereal::BinaryOutputArchive archive(out);
    archive(state);
  }
}

template <class T>
void load_state(T& state, std::istream& in) {
  if constexpr (StreamState<T>) {
    state.load(in);
  } else {
    cereal::BinaryInputArchive archive(in);
    archive(state);
  }
}

}  // namespace detail
}  // namespace limber
