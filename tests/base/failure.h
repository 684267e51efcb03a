#pragma once

#include <string>

#include "support/failure.h"

namespace pushmesh {

/// The message of what `call` throws, if that has `code`; else text that says otherwise.
template <typename Call>
std::string failure_of(const Call& call, Code code = Code::invalid_argument) {
  const Status status = thrown_by(call);
  return status.code() == code ? status.message() : status.ok() ? "(no error)" : "(another code)";
}

}  // namespace pushmesh
