// The user's own secret, for jobs that get none from their options or their launcher.
#pragma once

#include <string>
#include <string_view>

#include "base/environment.h"
#include "base/settings.h"

namespace pushmesh {

/// Unless there is a token or `insecure` is set, reads the token file, which is made if it does not
/// exist. Leaves its path in `settings.token_file`, and "" if it was not used. Throws.
void load_token(const Environment& environment, Settings& settings);

/// The two ways to give a process its job's token. `token_file` is where it got its own, or "".
std::string token_advice(std::string_view token_file);

}  // namespace pushmesh
