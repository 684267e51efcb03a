// What the C ABI's handles are.
#pragma once

#include <memory>
#include <mutex>

#include "base/options.h"
#include "boundary.h"
#include "node/node.h"

struct pushmesh_config {
  mutable std::mutex mutex;
  pushmesh::Options options;
};

struct pushmesh_node {
  std::shared_ptr<pushmesh::Node> node;

  [[nodiscard]] pushmesh::Engine& engine() const { return node->engine(); }
  /// The engine, as an owner of the whole node.
  [[nodiscard]] std::shared_ptr<pushmesh::Engine> holder() const { return {node, &engine()}; }
};

struct pushmesh_worker : pushmesh_node {};
struct pushmesh_server : pushmesh_node {};

struct pushmesh_queue {
  std::shared_ptr<pushmesh::Engine> engine;
  std::shared_ptr<pushmesh::CompletionQueue> queue;
};

struct pushmesh_group {
  std::shared_ptr<pushmesh::Engine> engine;
  std::shared_ptr<const pushmesh::collective::Group> members;
};

namespace pushmesh::capi {

// Operations and requests are too frequent to be wrapped: their handles are the objects.
inline Operation& from_handle(pushmesh_op& op) { return reinterpret_cast<Operation&>(op); }
inline pushmesh_op* to_handle(Operation& operation) {
  return reinterpret_cast<pushmesh_op*>(&operation);
}

/// For a group or a queue of `owner`'s that is used with `user`.
inline void check_owner(const Engine& owner, const Engine& user, const char* what) {
  if (&owner != &user) {
    fail(Code::invalid_argument, "the {} belongs to another node", what);
  }
}

Settings resolve(const pushmesh_config* config, Role role);

/// Creates a worker's or a server's handle, and with `wait` waits until it is ready.
template <typename Handle>
pushmesh_status create_node(Role role, const pushmesh_config* config, bool wait, Handle** handle,
                            pushmesh_error** error) {
  return guarded(error, [&] {
    Handle*& result = output(handle, role_name(role));
    auto created = std::make_unique<Handle>();
    created->node = Node::start(role, resolve(config, role));
    if (wait) {
      created->node->wait_ready(forever);
    }
    result = created.release();
  });
}

template <typename Handle>
void release_node(Handle* handle) {
  // A forked child leaves all that it inherited alone; see ForkGuard.
  if (handle != nullptr && !handle->engine().inherited()) {
    handle->node->close();
    delete handle;
  }
}

}  // namespace pushmesh::capi
