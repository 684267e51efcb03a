// How the nodes of `bench exchange` keep in step. Servers need no arguments: all workers send the
// same Order as a request's metadata, and a server confirms it by sending it back.
//
// A pass is an order to every server, that many exchanges, and a barrier of all nodes. Each pass
// sends new bytes, and after the barrier both sides check the last ones that they received.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <span>

#include "bench/bench.h"

namespace pushmesh::cli {

enum class Serving : std::uint32_t {
  buffer,      ///< receive(), and respond from a buffer that is ready.
  echo,        ///< receive(), and respond with the pushed tensor.
  registered,  ///< get_batch() into a registered buffer, and respond from a buffer that is ready.
};

struct Workload {
  std::uint64_t push = 0;  ///< Bytes to each server; 0 is no tensor.
  std::uint64_t pull = 0;  ///< Bytes from each server; 0 is no tensor.
  Serving serving = Serving::buffer;
  std::uint16_t alloc = 0;
  std::uint16_t prepared = 0;

  friend bool operator==(const Workload&, const Workload&) = default;
};

struct Order {
  /// The server turns '?' into '!', which the built-in server's echo would not.
  std::array<char, 8> mark = {'b', 'e', 'n', 'c', 'h', ' ', '1', '?'};
  Workload workload;
  std::uint64_t pass = 0;
  /// With 0 there is no pass. Workers that pull get the pushes of all, in rank order.
  std::uint64_t rounds = 0;

  [[nodiscard]] Order confirmed() const {
    Order copy = *this;
    copy.mark.back() = '!';
    return copy;
  }

  /// Metadata of another size gives an order with no mark.
  static Order read(const void* meta, std::uint64_t size) {
    Order order{.mark = {}};
    if (size == sizeof order) {
      std::memcpy(&order, meta, size);
    }
    return order;
  }

  friend bool operator==(const Order&, const Order&) = default;
};

void measure_exchanges(const BenchOptions& options, std::span<const Workload> workloads);
void serve_exchanges(const BenchOptions& options);

}  // namespace pushmesh::cli
