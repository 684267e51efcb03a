#include "run/placeholders.h"

#include "node_options.h"

namespace pushmesh::cli {
namespace {

/// Most jobs end within this time of their first exit, and never need a placeholder.
constexpr std::chrono::milliseconds delay(250);

}  // namespace

void Placeholders::exited(NodeId id) {
  if (!decided_) {
    nodes_.push_back({id, Clock::now() + delay});
  }
}

std::vector<NodeId> Placeholders::poll() {
  if (nodes_.empty()) {
    return {};
  }
  std::vector<NodeId> absent;
  decided_ = pushmesh_scheduler_wait(scheduler_, 0, nullptr) != PUSHMESH_TIMEOUT;
  for (Placeholder& node : nodes_) {
    if (decided_ || Clock::now() < node.due) {
      break;
    }
    const pushmesh_status status = join(node);
    if (status == PUSHMESH_OK) {
      absent.push_back(node.id);
    } else if (status != PUSHMESH_TIMEOUT) {
      decided_ = true;
    }
  }
  // They leave together, because one that is still linking to its peers needs the others.
  decided_ = decided_ || absent.size() == nodes_.size();
  if (!decided_) {
    return {};
  }
  nodes_.clear();
  return absent;
}

pushmesh_status Placeholders::join(Placeholder& node) {
  if (!node.worker && !node.server) {
    const Config config = NodeOptions()
                              .set("rank", std::to_string(node.id.rank))
                              .set("elastic", "false")
                              .set("log_level", "off")
                              .config();
    pushmesh_worker* worker = nullptr;
    pushmesh_server* server = nullptr;
    const pushmesh_status status = node.id.role == PUSHMESH_ROLE_WORKER
                                       ? pushmesh_worker_start(config.get(), &worker, nullptr)
                                       : pushmesh_server_start(config.get(), &server, nullptr);
    if (status != PUSHMESH_OK) {
      return status;
    }
    node.worker.reset(worker);
    node.server.reset(server);
  }
  return pushmesh_node_wait_ready(node.worker ? pushmesh_worker_node(node.worker.get())
                                              : pushmesh_server_node(node.server.get()),
                                  0, nullptr);
}

}  // namespace pushmesh::cli
