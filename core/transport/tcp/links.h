#pragma once

#include <memory>
#include <vector>

#include "base/clock.h"
#include "base/descriptor.h"
#include "transport/link.h"
#include "transport/tcp/io_threads.h"

namespace pushmesh::tcp {

/// `socket` is connected and non-blocking.
std::unique_ptr<Link> make_link(Descriptor socket);

/// A link for a network that one core or one flow cannot fill. `first` carries frames and small
/// writes as a plain link does, and large writes are spread over `stripes`.
std::unique_ptr<Link> make_striped_link(Descriptor first, std::vector<Descriptor> stripes,
                                        std::shared_ptr<IoThreads> io_threads, Duration patience);

}  // namespace pushmesh::tcp
