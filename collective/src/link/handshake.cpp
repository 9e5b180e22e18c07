#include "handshake.hpp"

#include <sodium.h>

#include <array>
#include <utility>

#include "limber/base/error.hpp"

namespace limber {
namespace {

constexpr std::size_t kNonceBytes = 32;
constexpr std::size_t kProofBytes = crypto_auth_hmacsha256_BYTES;
constexpr std::string_view kProtocol = "limber control plane 1";

const unsigned char* bytes_of(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

}  // namespace

std::string random_token() {
  if (sodium_init() < 0) throw Error("cannot initialise libsodium");
  std::array<unsigned char, kNonceBytes / 2> bits{};
  randombytes_buf(bits.data(), bits.size());
  std::array<char, kNonceBytes + 1> text{};
  return sodium_bin2hex(text.data(), text.size(), bits.data(), bits.size());
}

Handshake::Handshake(Role role, std::string secret)
    : role_(role), secret_(std::move(secret)), own_nonce_(random_token()) {}

std::size_t Handshake::expected_bytes() const {
  if (proved_) return 0;
  if (role_ == Role::kListener) return kNonceBytes + kProofBytes;
  return peer_nonce_.empty() ? kNonceBytes : kProofBytes;
}

std::string Handshake::advance(std::string_view message) {
  if (peer_nonce_.empty()) {
    peer_nonce_ = message.substr(0, kNonceBytes);
    if (role_ == Role::kCaller) return own_nonce_ + proof_by(role_);
    message.remove_prefix(kNonceBytes);
  }
  const std::string expected = proof_by(role_ == Role::kCaller ? Role::kListener : Role::kCaller);
  if (sodium_memcmp(message.data(), expected.data(), kProofBytes) != 0) {
    throw Error("it does not hold the job's secret");
  }
  proved_ = true;
  return role_ == Role::kListener ? proof_by(role_) : "";
}

std::string Handshake::proof_by(Role prover) const {
  // The prover's role is signed too, so that a proof cannot be reflected.
  std::string text(kProtocol);
  text += prover == Role::kListener ? "listener" : "caller";
  text += prover == role_ ? own_nonce_ + peer_nonce_ : peer_nonce_ + own_nonce_;
  crypto_auth_hmacsha256_state state;
  crypto_auth_hmacsha256_init(&state, bytes_of(secret_), secret_.size());
  crypto_auth_hmacsha256_update(&state, bytes_of(text), text.size());
  std::string proof(kProofBytes, '\0');
  crypto_auth_hmacsha256_final(&state, reinterpret_cast<unsigned char*>(proof.data()));
  return proof;
}

}  // namespace limber
