// The control plane's cryptography.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "cluster/messages.h"

namespace pushmesh::control {

Digest random_digest();

/// A value that only the holders of `key` can compute, and that is of no use for another purpose.
Digest derive(const Digest& key, std::string_view purpose, std::string_view subject);

struct KeyPair {
  Digest public_key{};
  Digest secret_key{};
};

/// Curve25519 keys that follow from `seed`.
KeyPair key_pair(const Digest& seed);

/// What CURVE authenticates with. Each side knows both, and trusts only the other's.
struct CurveKeys {
  KeyPair scheduler;
  KeyPair node;
};

/// Nothing for an empty token.
std::optional<CurveKeys> curve_keys(std::string_view token);

/// Compares in constant time.
bool same(const Digest& left, const Digest& right);

/// 64 bits of `digest`, and never 0.
std::uint64_t to_id(const Digest& digest);

}  // namespace pushmesh::control
