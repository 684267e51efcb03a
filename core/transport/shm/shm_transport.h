#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/descriptor.h"
#include "memory/segment.h"
#include "transport/transport.h"

namespace pushmesh::shm {

/// `socket` is a non-blocking SOCK_SEQPACKET connection, and `memory` holds a ShmLayout.
std::unique_ptr<Link> make_link(Descriptor socket, std::shared_ptr<Segment> memory, Side side);

std::unique_ptr<Transport> open_transport(const Settings& settings,
                                          const std::vector<std::string>& hosts);
std::vector<std::string> report();

}  // namespace pushmesh::shm
