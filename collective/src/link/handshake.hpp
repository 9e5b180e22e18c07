#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace limber {

/// 128 random bits in hexadecimal.
std::string random_token();

/// Proves to each end of a link that the other holds the secret, which is never sent.
///
/// The listener sends a nonce; the caller answers with its own and an HMAC of both; the listener
/// answers with another HMAC of both. Every message has a fixed length.
class Handshake {
 public:
  enum class Role { kListener, kCaller };

  Handshake(Role role, std::string secret);

  /// What this end sends before it has heard anything.
  [[nodiscard]] std::string opening() const { return role_ == Role::kListener ? own_nonce_ : ""; }

  /// The length of the message that advance() wants next; 0 once the peer has proved itself.
  [[nodiscard]] std::size_t expected_bytes() const;

  /// Takes that message and returns the reply, which may be empty. Throws an Error on a bad proof.
  std::string advance(std::string_view message);

 private:
  [[nodiscard]] std::string proof_by(Role prover) const;

  Role role_;
  std::string secret_;
  std::string own_nonce_;
  std::string peer_nonce_;
  bool proved_ = false;
};

}  // namespace limber
