// Random bytes and keyed hashes, from libsodium.
#pragma once

#include <array>
#include <string_view>

#include "wire/codec.h"

namespace pushmesh {

using Digest = std::array<unsigned char, 32>;

Digest random_digest();

/// A key of fixed size for a token of any length.
Digest derive_key(std::string_view token);

/// Proves knowledge of `key`, for this message only.
Digest sign(const Digest& key, Bytes message);

/// Compares in constant time.
bool same_digest(const Digest& one, const Digest& other);

}  // namespace pushmesh
