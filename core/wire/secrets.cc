#include "wire/secrets.h"

#include <sodium.h>

#include "base/status.h"

namespace pushmesh {
namespace {

static_assert(sizeof(Digest) == crypto_verify_32_BYTES);

void start_sodium() {
  static const bool started = sodium_init() >= 0;
  if (!started) {
    fail(Code::unavailable, "cannot initialize libsodium");
  }
}

Digest hash(Bytes message, std::span<const unsigned char> key) {
  start_sodium();
  Digest digest;
  crypto_generichash(digest.data(), digest.size(),
                     reinterpret_cast<const unsigned char*>(message.data()), message.size(),
                     key.data(), key.size());
  return digest;
}

}  // namespace

Digest random_digest() {
  start_sodium();
  Digest digest;
  randombytes_buf(digest.data(), digest.size());
  return digest;
}

Digest derive_key(std::string_view token) { return hash(as_bytes(token), {}); }

Digest sign(const Digest& key, Bytes message) { return hash(message, key); }

bool same_digest(const Digest& one, const Digest& other) {
  return crypto_verify_32(one.data(), other.data()) == 0;
}

}  // namespace pushmesh
