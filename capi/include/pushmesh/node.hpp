/** @file
 * What workers and servers have in common.
 */
#ifndef PUSHMESH_NODE_HPP
#define PUSHMESH_NODE_HPP

#include <cstdint>
#include <string_view>
#include <utility>

#include "pushmesh/buffer.h"
#include "pushmesh/node.h"
#include "pushmesh/op.hpp"
#include "pushmesh/tensor.hpp"

namespace pushmesh::inline v0 {

/** A zeroed tensor in the memory that travels fastest, from Node::alloc(). */
class Buffer : public detail::Owner<pushmesh_buffer, pushmesh_buffer_release> {
 public:
  [[nodiscard]] void* data() const noexcept { return pushmesh_buffer_data(native()); }
  [[nodiscard]] std::uint64_t size_bytes() const noexcept { return pushmesh_buffer_size(native()); }

  /** A view of the whole, valid as long as the buffer. */
  [[nodiscard]] Tensor tensor() const& {
    return {data(), layout_.dtype(), layout_.shape(), layout_.device()};
  }
  void tensor() const&& = delete;

  operator Tensor() const& { return tensor(); }
  operator ConstTensor() const& { return tensor(); }
  operator Tensor() const&& = delete;
  operator ConstTensor() const&& = delete;

 private:
  friend class Node;
  Buffer(pushmesh_buffer* buffer, Tensor layout) : Owner(buffer), layout_(std::move(layout)) {}

  Tensor layout_;
};

/** Who takes part in a barrier. */
enum class Scope : std::int32_t {
  workers = PUSHMESH_SCOPE_WORKERS,
  servers = PUSHMESH_SCOPE_SERVERS,
  all = PUSHMESH_SCOPE_ALL
};

/** A worker or a server. Its functions may be called from any thread, and from several at once. */
class Node {
 public:
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  [[nodiscard]] pushmesh_node* native_node() const noexcept { return node_; }

  /** Waits until a node from `start` has joined its job. False if `timeout` passes first. */
  bool wait_ready(Seconds timeout = forever) {
    return detail::attempt(PUSHMESH_TIMEOUT, pushmesh_node_wait_ready, node_,
                           detail::limit(timeout));
  }

  [[nodiscard]] Role role() const noexcept { return static_cast<Role>(pushmesh_node_role(node_)); }
  /** Among the nodes of its role. Like the two sizes, it is -1 until the node is ready. */
  [[nodiscard]] int rank() const noexcept { return pushmesh_node_rank(node_); }
  [[nodiscard]] int num_workers() const noexcept { return pushmesh_node_num_workers(node_); }
  [[nodiscard]] int num_servers() const noexcept { return pushmesh_node_num_servers(node_); }

  /** The transport to a peer, such as "shm"; empty if it has gone, or is not linked yet. */
  [[nodiscard]] std::string_view transport(Role role, int rank) const noexcept {
    const char* name = pushmesh_node_transport(node_, static_cast<pushmesh_role>(role), rank);
    return name != nullptr ? name : "";
  }

  [[nodiscard]] Buffer alloc(Dtype dtype, Dims shape, Device device = cpu) {
    Tensor layout(nullptr, dtype, std::move(shape), device);
    auto* buffer =
        detail::fetch<pushmesh_buffer*>(pushmesh_node_alloc, node_, layout.size_bytes(), device);
    return {buffer, std::move(layout)};
  }

  template <Element T>
  [[nodiscard]] Buffer alloc(Dims shape, Device device = cpu) {
    return alloc(dtype_of<T>, std::move(shape), device);
  }

  /** Makes a queue for OpOptions::queue. */
  [[nodiscard]] Queue completion_queue() {
    return Queue(detail::fetch<pushmesh_queue*>(pushmesh_queue_create, node_));
  }

  /** Waits for all nodes of this one's role, or for OpOptions::group. */
  void barrier(const OpOptions& options = {}) {
    barrier(role() == Role::server ? Scope::servers : Scope::workers, options);
  }
  void barrier(Scope scope, const OpOptions& options = {}) {
    barrier_async(scope, detail::waiting(options)).get();
  }
  Pending<> barrier_async(Scope scope, const OpOptions& options = {}) {
    return detail::submit(detail::nothing, options, pushmesh_node_barrier, node_,
                          static_cast<std::int32_t>(scope));
  }

 protected:
  explicit Node(pushmesh_node* node) noexcept : node_(node) {}
  Node(Node&& other) noexcept : node_(std::exchange(other.node_, nullptr)) {}
  Node& operator=(Node&& other) noexcept {
    node_ = std::exchange(other.node_, nullptr);
    return *this;
  }
  ~Node() = default;

 private:
  pushmesh_node* node_;
};

}  // namespace pushmesh::inline v0

#endif
