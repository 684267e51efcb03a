#pragma once

#include <memory>
#include <string>
#include <vector>

#include "transport/transport.h"

namespace pushmesh::rdma {

std::unique_ptr<Transport> open_transport(const Settings& settings,
                                          const std::vector<std::string>& hosts);
std::vector<std::string> report();

}  // namespace pushmesh::rdma
