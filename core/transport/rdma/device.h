#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/immovable.h"
#include "transport/rdma/ports.h"
#include "transport/rdma/verbs.h"

namespace pushmesh::rdma {

// The limit on locked memory, which all that a card can reach counts against.

/// Why a call that would have pinned `size` more bytes failed with the errno value `cause`. If the
/// limit can be to blame, this names it, the value needed, and how to raise it.
std::string explain_pinning(int cause, std::uint64_t size);

/// The limit, with advice.
std::string describe_locked_memory();

/// Every port of this machine, usable or not.
std::vector<Port> list_ports();

enum class Access : std::uint8_t { source, destination };

/// Memory that a card can reach for as long as this lives. It keeps its device open.
using Registration = std::shared_ptr<const ibv_mr>;

/// One node's use of one port, with its own protection domain. Thread-safe.
class Device : public std::enable_shared_from_this<Device>, Immovable {
 public:
  explicit Device(Rail rail);

  [[nodiscard]] const Rail& rail() const { return rail_; }
  [[nodiscard]] std::string name() const { return rail_.port.name(); }
  [[nodiscard]] const ibv_device_attr& limits() const { return limits_; }
  [[nodiscard]] ibv_context* context() const { return context_.get(); }
  [[nodiscard]] ibv_pd* domain() const { return domain_.get(); }
  [[nodiscard]] bool active() const;

  /// Null, with errno set, if it is refused. Peers can write to a destination, and read nothing.
  /// GPU memory is registered through `dma_buf` if that is given and works, else by its address,
  /// which needs the nvidia-peermem module.
  Registration register_memory(std::byte* data, std::uint64_t size, Access access,
                               int dma_buf = -1);

  /// Throws "cannot `action` on this port", for errno and a call that pins about `size` bytes.
  [[noreturn]] void fail_to(std::string_view action, std::uint64_t size = 0) const;

 private:
  Rail rail_;
  Handle<ibv_context> context_;
  Handle<ibv_pd> domain_;
  ibv_device_attr limits_{};
};

}  // namespace pushmesh::rdma
