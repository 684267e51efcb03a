#include "cluster/proof.h"

#include <sodium.h>

#include <algorithm>
#include <cstring>
#include <string>

namespace pushmesh::control {
namespace {

void initialize() {
  static const bool ready = sodium_init() >= 0;
  if (!ready) {
    fail(Code::unavailable, "cannot initialize libsodium");
  }
}

Digest hash(std::string_view text, const Digest* key) {
  initialize();
  Digest digest{};
  crypto_generichash(digest.data(), digest.size(),
                     reinterpret_cast<const unsigned char*>(text.data()), text.size(),
                     key != nullptr ? key->data() : nullptr, key != nullptr ? key->size() : 0);
  return digest;
}

}  // namespace

Digest random_digest() {
  initialize();
  Digest digest{};
  randombytes_buf(digest.data(), digest.size());
  return digest;
}

Digest derive(const Digest& key, std::string_view purpose, std::string_view subject) {
  return hash(fmt::format("pushmesh {}:{}", purpose, subject), &key);
}

KeyPair key_pair(const Digest& seed) {
  static_assert(sizeof(Digest) == crypto_box_SEEDBYTES);
  initialize();
  KeyPair pair;
  crypto_box_seed_keypair(pair.public_key.data(), pair.secret_key.data(), seed.data());
  return pair;
}

std::optional<CurveKeys> curve_keys(std::string_view token) {
  if (token.empty()) {
    return std::nullopt;
  }
  const Digest key = hash(token, nullptr);
  return CurveKeys{key_pair(derive(key, "curve", "scheduler")),
                   key_pair(derive(key, "curve", "node"))};
}

bool same(const Digest& left, const Digest& right) {
  return sodium_memcmp(left.data(), right.data(), left.size()) == 0;
}

std::uint64_t to_id(const Digest& digest) {
  std::uint64_t id = 0;
  std::memcpy(&id, digest.data(), sizeof id);
  return std::max<std::uint64_t>(id, 1);
}

}  // namespace pushmesh::control
