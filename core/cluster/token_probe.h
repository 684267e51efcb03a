#pragma once

#include <optional>
#include <string>

#include "base/descriptor.h"
#include "base/network.h"
#include "cluster/keys.h"

namespace pushmesh::control {

/// Finds out whether the token is why a handshake with `scheduler` has failed. Returns how the two
/// differ, or "" if they do not or that cannot be told within two seconds or before `stop`.
///
/// libzmq cannot say: a CURVE server hangs up without a word on a client that has the wrong key for
/// it, as a dying one does. So this goes through the start of a handshake on a socket of its own.
std::string probe_token(const HostPort& scheduler, const std::optional<CurveKeys>& keys,
                        const Signal* stop);

}  // namespace pushmesh::control
