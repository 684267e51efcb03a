// One of the further connections of a striped link. IoThreads drive it, and the link's own thread
// only hands it pieces and reads what has become of them.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/clock.h"
#include "base/status.h"
#include "transport/link.h"
#include "transport/tcp/io_threads.h"

namespace pushmesh::tcp {

/// What a link shares with its stripes. The mutex guards the stripes' members too, and is never
/// held while bytes are copied.
struct StripeState {
  struct ArrivedPiece {
    RegionId region;
    std::uint64_t size;
  };

  void announce() {
    if (!std::exchange(has_news, true)) {
      news.raise();
    }
  }

  std::mutex mutex;
  std::condition_variable_any let_go;  ///< An I/O thread has left a region, or a stripe.
  std::unordered_map<RegionId, Buffer> regions;
  std::vector<ArrivedPiece> arrivals;
  Status hangup;  ///< Why a stripe's connection has ended.
  Status fault;   ///< What breaks the whole link at once.
  bool has_news = false;
  Signal news;  ///< Raised while `has_news`.
};

/// Callers hold the shared state's mutex, except for serve().
class Stripe final : public IoThreads::IoTask, LinkEvents, Immovable {
 public:
  struct Piece {
    Buffer source;
    RegionId region;
    std::uint64_t offset;
  };

  /// `io_threads` must outlive close().
  static std::shared_ptr<Stripe> start(std::unique_ptr<Link> connection,
                                       std::shared_ptr<StripeState> shared, IoThreads& io_threads);

  /// `piece` is max_piece bytes at most.
  void queue(const Piece& piece);

  /// All bytes that were ever queued, and those of them that are no longer read.
  [[nodiscard]] std::uint64_t queued() const { return queued_; }
  [[nodiscard]] std::uint64_t released() const { return released_; }

  [[nodiscard]] bool filling(RegionId region) const { return filling_ == region; }
  [[nodiscard]] bool ended() const { return ended_; }

  /// Throws peer_lost if its packets have gone unanswered for `patience`.
  void maintain(Duration patience);
  /// Starts no further system call, and returns whether none is under way.
  bool stop() noexcept;
  /// Waits for the system call that is under way.
  void close() noexcept;

  void serve() noexcept override;

 private:
  Stripe(std::unique_ptr<Link> connection, std::shared_ptr<StripeState> shared,
         IoThreads& io_threads);

  void on_frame(Bytes frame) override;
  std::byte* locate(RegionId id, std::uint64_t offset, std::uint64_t size) override;
  void on_landed(RegionId id, std::uint64_t size) override;

  bool take_turn();
  void leave_region();
  void watch() const;

  std::unique_ptr<Link> connection_;  ///< An I/O thread's alone while `busy_`.
  int socket_;
  std::shared_ptr<StripeState> shared_;
  IoThreads& io_threads_;
  std::deque<Piece> pieces_;
  std::uint64_t queued_ = 0;
  std::uint64_t released_ = 0;
  std::optional<RegionId> filling_;
  Time unanswered_since_ = never;
  bool ended_ = false;
  bool busy_ = false;
  bool stopped_ = false;
  bool closed_ = false;
};

}  // namespace pushmesh::tcp
