#pragma once

#include <stop_token>

#include "limber/base/internal/descriptor.hpp"
#include "limber/collective/internal/reception.hpp"

namespace limber {

/// Carries large byte strings over a connected socket, straight from and into their memory. Every
/// method throws an Error if the peer hangs up, or takes or gives nothing for `patience`.
class BulkStream {
 public:
  BulkStream(Descriptor socket, Seconds patience, std::stop_token stop = {});

  void write(std::string_view bytes);
  void write(const Reception::Parts& parts);
  Reception::Parts read_parts();

 private:
  void read(char* bytes, std::size_t size);
  std::uint64_t read_number();
  std::string read_string();
  /// Returns how many bytes the call has moved.
  std::size_t account_for(ssize_t result, short awaited);

  Descriptor socket_;
  Seconds patience_;
  std::stop_token stop_;
  Seconds idle_{0};
};

}  // namespace limber
