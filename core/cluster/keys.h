// The control plane's keys and ids.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/descriptor.h"
#include "base/network.h"
#include "wire/secrets.h"

namespace pushmesh::control {

/// A value that only the holders of `key` can compute, and that is of no use for another purpose.
Digest derive(const Digest& key, std::string_view purpose, std::string_view subject);

/// For Curve25519.
struct KeyPair {
  Digest public_key{};
  Digest secret_key{};
};

KeyPair key_pair(const Digest& seed);

/// What CURVE authenticates with. Each side knows both, and trusts only the other's.
struct CurveKeys {
  KeyPair scheduler;
  KeyPair node;
};

/// Nothing for an empty token.
std::optional<CurveKeys> curve_keys(std::string_view token);

/// 64 bits of `digest`, and never 0.
std::uint64_t to_id(const Digest& digest);

inline std::uint64_t random_id() { return to_id(random_digest()); }

/// Finds out whether the token is why a handshake with `scheduler` has failed. Returns how the two
/// differ, or "" if they do not or that cannot be told within two seconds or before `stop`.
///
/// libzmq cannot say: a CURVE server hangs up without a word on a client that has the wrong key for
/// it, as a dying one does. So this goes through the start of a handshake on a socket of its own.
std::string probe_token(const HostPort& scheduler, const std::optional<CurveKeys>& keys,
                        const Signal* stop);

}  // namespace pushmesh::control
