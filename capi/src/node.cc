#include "submit.h"

using namespace pushmesh;
using namespace pushmesh::capi;

namespace {

/// The context of a node whose place in its job is settled, or null.
const Context* settled(const pushmesh_node* node) {
  return node != nullptr && node->node->ready() && node->node->role() != Role::endpoint
             ? &node->engine().context()
             : nullptr;
}

}  // namespace

pushmesh_status pushmesh_node_wait_ready(pushmesh_node* node, double timeout,
                                         pushmesh_error** error) {
  return guarded(error, [&]() -> Status {
    if (require(node, "node").node->wait_ready(to_timeout(timeout))) {
      return {};
    }
    return {Code::timeout, fmt::format("the job has not assembled after {:g} s", timeout)};
  });
}

pushmesh_role pushmesh_node_role(const pushmesh_node* node) {
  return static_cast<pushmesh_role>(node == nullptr ? Role::none : node->node->role());
}

int32_t pushmesh_node_rank(const pushmesh_node* node) {
  const Context* context = settled(node);
  return context == nullptr ? -1 : context->self().rank;
}

int32_t pushmesh_node_num_workers(const pushmesh_node* node) {
  const Context* context = settled(node);
  return context == nullptr ? -1 : context->roster().workers;
}

int32_t pushmesh_node_num_servers(const pushmesh_node* node) {
  const Context* context = settled(node);
  return context == nullptr ? -1 : context->roster().servers;
}

const char* pushmesh_node_transport(pushmesh_node* node, pushmesh_role role, int32_t rank) {
  const char* name = "";
  if (node != nullptr && (role == PUSHMESH_ROLE_WORKER || role == PUSHMESH_ROLE_SERVER)) {
    guarded(nullptr, [&] {
      const Engine::Lock lock(node->engine());
      const NodeId peer{static_cast<Role>(role), rank};
      if (Context& context = node->engine().context();
          context.members().is_member(peer) && !context.peer(peer).gone()) {
        name = context.peer(peer).capabilities().transport;
      }
    });
  }
  return *name == '\0' ? nullptr : name;
}

void pushmesh_node_set_tracing(pushmesh_node* node, int32_t enabled) {
  if (node != nullptr) {
    node->node->set_tracing(enabled != 0);
  }
}

pushmesh_status pushmesh_node_barrier(pushmesh_node* node, int32_t scope,
                                      const pushmesh_op_options* options, pushmesh_op** op,
                                      pushmesh_error** error) {
  clear(op);
  return guarded(error, [&] {
    const pushmesh_node& self = require(node, "node");
    if (scope < PUSHMESH_SCOPE_WORKERS || scope > PUSHMESH_SCOPE_ALL) {
      fail(Code::invalid_argument, "{} is not a pushmesh_scope", scope);
    }
    return submit(
        self.engine(), [&] { return self.holder(); }, options, op, no_tensors,
        [&](const CheckedOptions& checked) -> Operation& {
          collective::Collectives& collectives = self.node->collectives();
          if (checked.group) {
            if (scope != PUSHMESH_SCOPE_WORKERS) {
              fail(Code::invalid_argument, "a barrier with a group is one of workers");
            }
            return collectives.submit({.kind = collective::Kind::barrier, .group = checked.group},
                                      checked.submission);
          }
          return collectives.barrier(static_cast<collective::Scope>(scope), checked.submission);
        });
  });
}
