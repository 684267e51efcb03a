#pragma once

#include <memory>
#include <string>

#include "cluster/bootstrap_store.h"

namespace pushmesh {

/// The notice that is published as `key` at mpirun's PMIx server. Null if libpmix cannot be loaded,
/// and then dlerror() says why. Throws unavailable.
std::unique_ptr<BootstrapStore> open_pmix(const Environment& environment, const std::string& key);

}  // namespace pushmesh
