// Takes the transport's place in a build without the headers of libibverbs.
#include "base/status.h"
#include "transport/rdma/rdma_transport.h"

namespace pushmesh::rdma {
namespace {

[[noreturn]] void fail_not_built() {
  fail(
      Code::unavailable,
      "this build of Pushmesh has no RDMA, since the headers of libibverbs were not found; install "
      "libibverbs-dev or rdma-core-devel, version 32 or later, and build again");
}

}  // namespace

std::unique_ptr<Transport> open_transport(const Settings& /*settings*/,
                                          const std::vector<std::string>& /*hosts*/) {
  fail_not_built();
}

std::vector<std::string> report() { fail_not_built(); }

}  // namespace pushmesh::rdma
