#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "base/clock.h"
#include "transport/tcp/io_threads.h"
#include "transport/transport.h"
#include "wire/secrets.h"

namespace pushmesh::tcp {

struct StreamNote {
  std::uint64_t streams = 0;  ///< Offered, chosen, or found.
  Digest secret{};
  std::array<char, 96> address{};
};

/// What one node brings to its links. Each link has the streams of the end that wants fewer.
struct Striping {
  int streams = 1;
  std::shared_ptr<IoThreads> io_threads;  ///< Null for one stream.
  Duration patience{};                    ///< For a stripe whose packets go unanswered.
};

/// `striping` must outlive the result.
std::unique_ptr<LinkSetup> make_setup(const Striping& striping, Side side);

}  // namespace pushmesh::tcp
