// The two directions of a TCP link. The stream is a sequence of frames and pieces of writes; each
// begins with a 32-bit word that holds its kind and the size of its payload.
#pragma once

#include <sys/types.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "base/immovable.h"
#include "base/status.h"
#include "transport/link.h"

namespace pushmesh::tcp {

/// Contiguous bytes that come in at the back and leave at the front. The capacity is only address
/// space: pages are taken as they are used, and given back by trim().
class ByteQueue : Immovable {
 public:
  explicit ByteQueue(std::size_t capacity);
  ~ByteQueue();

  [[nodiscard]] std::byte* front() const { return data_ + begin_; }
  [[nodiscard]] std::size_t size() const { return end_ - begin_; }
  [[nodiscard]] bool empty() const { return begin_ == end_; }

  /// Room for `size` more bytes, or null. It may move the contents.
  std::byte* reserve(std::size_t size) {
    if (size > capacity_ - end_ && !compact(size)) {
      return nullptr;
    }
    return data_ + end_;
  }

  void push(std::size_t size) {
    end_ += size;
    stretched_ |= end_ > first_page;
  }

  /// The bytes stay where they are until the next reserve().
  void pop(std::size_t size) {
    begin_ += size;
    if (empty()) {
      begin_ = end_ = 0;
    }
  }

  /// Frees the pages, if more than the first was used but not since the previous call.
  void trim();

 private:
  static constexpr std::size_t first_page = 4096;

  bool compact(std::size_t wanted);

  std::byte* data_;
  std::size_t capacity_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  bool stretched_ = false;
  bool holds_pages_ = false;
};

inline constexpr std::size_t max_frame = std::size_t{64} << 10;

/// An urgent frame waits for the rest of one piece. Smaller ones cost throughput in system calls.
inline constexpr std::size_t max_piece = std::size_t{1} << 20;

using Word = std::uint32_t;
inline constexpr Word piece_bit = Word{1} << 31;

/// It fills a cache line. The kernel puts it at the start of a page and the tensor behind it, and
/// on Zen 3 that copy takes ten times as long if it shifts an aligned tensor by less than 32 bytes.
struct PieceHeader {
  Word word;
  RegionId region;
  std::uint64_t offset;
  std::array<std::byte, 48> unused{};
};

/// The end of a connection, as opposed to a fault in what came over it.
class Hangup : public Error {
 public:
  explicit Hangup(std::string why) : Error({Code::peer_lost, std::move(why)}) {}
};

/// Sends frames at once when it can. It holds one piece, by reference, and the frames behind it.
/// After a failure it discards everything, so that the receiver can still deliver what has come.
class Sender {
 public:
  explicit Sender(int socket) : socket_(socket) {}

  std::byte* begin_frame(std::size_t size);
  void end_frame(std::size_t size);

  /// The piece waits for the next call, so that a frame that follows it shares its last packet.
  std::uint64_t write(Bytes source, RegionId region, std::uint64_t offset);

  /// Tries a piece that has not been tried yet.
  void start() {
    if (untried_) {
      flush();
    }
  }

  /// Returns whether anything was sent or discarded.
  bool flush();

  [[nodiscard]] bool backlog() const { return !piece_.empty() || !frames_.empty(); }
  [[nodiscard]] std::uint64_t released() const { return accepted_ - piece_.size(); }
  /// The errno value that ended sending, or 0.
  [[nodiscard]] int failure() const { return failure_; }
  void trim() { frames_.trim(); }

 private:
  [[nodiscard]] ssize_t send_backlog() const;

  int socket_;
  int failure_ = 0;
  bool untried_ = false;
  PieceHeader header_{};
  Bytes header_left_;
  Bytes piece_;
  ByteQueue frames_{4 * max_frame};
  std::uint64_t accepted_ = 0;
};

class Receiver {
 public:
  explicit Receiver(int socket) : socket_(socket) {}

  /// Makes one system call, and delivers all that it completes. Throws at the end of the stream.
  bool receive(LinkEvents& events);

  /// Throws away what has arrived so far.
  void discard() noexcept;

  void trim() { buffer_.trim(); }

 private:
  bool deliver_next(LinkEvents& events);
  void landed(std::size_t size, LinkEvents& events);

  int socket_;
  ByteQueue buffer_{2 * max_frame};
  std::size_t frame_missing_ = 0;  ///< What the frame at the front of the buffer still lacks.
  RegionId region_ = 0;            ///< Of the piece that is arriving.
  std::uint64_t offset_ = 0;
  std::size_t piece_left_ = 0;
};

/// Throws a Hangup for an errno value.
[[noreturn]] void fail_connection(int cause);

}  // namespace pushmesh::tcp
