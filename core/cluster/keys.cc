#include "cluster/keys.h"

#include <fmt/core.h>
#include <sodium.h>

#include <algorithm>
#include <cstring>
#include <string>

namespace pushmesh::control {

Digest derive(const Digest& key, std::string_view purpose, std::string_view subject) {
  return sign(key, as_bytes(fmt::format("pushmesh {}:{}", purpose, subject)));
}

KeyPair key_pair(const Digest& seed) {
  static_assert(sizeof(Digest) == crypto_box_SEEDBYTES);
  KeyPair pair;
  crypto_box_seed_keypair(pair.public_key.data(), pair.secret_key.data(), seed.data());
  return pair;
}

std::optional<CurveKeys> curve_keys(std::string_view token) {
  if (token.empty()) {
    return std::nullopt;
  }
  const Digest key = derive_key(token);
  return CurveKeys{key_pair(derive(key, "curve", "scheduler")),
                   key_pair(derive(key, "curve", "node"))};
}

std::uint64_t to_id(const Digest& digest) {
  std::uint64_t id = 0;
  std::memcpy(&id, digest.data(), sizeof id);
  return std::max<std::uint64_t>(id, 1);
}

}  // namespace pushmesh::control
