#pragma once

#include <gmock/gmock.h>

#include <ostream>

#include "base/status.h"

namespace pushmesh {

inline std::ostream& operator<<(std::ostream& out, const Status& status) {
  return out << "code " << static_cast<int>(status.code()) << ": " << status.message();
}

/// What `call` throws, or an ok status.
template <typename Call>
Status thrown_by(const Call& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.status();
  }
  return {};
}

MATCHER(IsOk, "") { return arg.ok(); }

MATCHER_P2(FailsWith, code, pattern, "") {
  return arg.code() == code && testing::Value(arg.message(), testing::ContainsRegex(pattern));
}

}  // namespace pushmesh
