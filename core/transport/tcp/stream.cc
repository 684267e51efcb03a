#include "transport/tcp/stream.h"

#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

namespace pushmesh::tcp {

ByteQueue::ByteQueue(std::size_t capacity)
    : data_(static_cast<std::byte*>(
          mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))),
      capacity_(capacity) {
  if (data_ == MAP_FAILED) {
    fail_system("cannot allocate a link's buffer", errno);
  }
  // Neighbouring queues merge into one mapping, where one huge page would fill several of them.
  madvise(data_, capacity_, MADV_NOHUGEPAGE);
}

ByteQueue::~ByteQueue() { munmap(data_, capacity_); }

void ByteQueue::trim() {
  if (std::exchange(stretched_, false)) {
    holds_pages_ = true;
  } else if (holds_pages_ && empty()) {
    madvise(data_, capacity_, MADV_DONTNEED);
    holds_pages_ = false;
  }
}

bool ByteQueue::compact(std::size_t wanted) {
  if (wanted > capacity_ - size()) {
    return false;
  }
  std::memmove(data_, front(), size());
  end_ = size();
  begin_ = 0;
  return true;
}

namespace {

/// How far to read without knowing what comes. Any of it that belongs to a piece is copied twice.
constexpr std::size_t read_ahead = std::size_t{16} << 10;

/// After a piece, another is likely. This still catches its header, or a few small frames.
constexpr std::size_t read_after_piece = 512;

iovec to_iovec(Bytes bytes) { return {const_cast<std::byte*>(bytes.data()), bytes.size()}; }

/// Removes up to `count` bytes from the front of `bytes`, and returns how many are left to remove.
std::size_t drop(Bytes& bytes, std::size_t count) {
  const std::size_t dropped = std::min(count, bytes.size());
  bytes = bytes.subspan(dropped);
  return count - dropped;
}

}  // namespace

void fail_connection(int cause) {
  if (cause == ENOBUFS || cause == ENOMEM) {
    fail_system("this node's kernel has no memory for the connection", cause);
  }
  throw Hangup(fmt::format("its connection failed ({})", std::generic_category().message(cause)));
}

std::byte* Sender::begin_frame(std::size_t size) {
  std::byte* room = frames_.reserve(sizeof(Word) + size);
  return room == nullptr ? nullptr : room + sizeof(Word);
}

void Sender::end_frame(std::size_t size) {
  const bool first = !backlog() || untried_;
  const auto word = static_cast<Word>(size);
  std::memcpy(frames_.front() + frames_.size(), &word, sizeof word);
  frames_.push(sizeof word + size);
  if (first) {
    flush();
  }
}

std::uint64_t Sender::write(Bytes source, RegionId region, std::uint64_t offset) {
  start();
  if (backlog()) {
    return 0;
  }
  const std::size_t size = std::min(source.size(), max_piece);
  header_ = {piece_bit | static_cast<Word>(size), region, offset};
  header_left_ = std::as_bytes(std::span(&header_, 1));
  piece_ = source.first(size);
  accepted_ += size;
  untried_ = true;
  return size;
}

bool Sender::flush() {
  untried_ = false;
  std::size_t done = header_left_.size() + piece_.size() + frames_.size();
  if (failure_ == 0) {
    const ssize_t sent = send_backlog();
    if (sent >= 0) {
      done = static_cast<std::size_t>(sent);
    } else if (errno == EAGAIN) {
      return false;
    } else {
      failure_ = errno;
    }
  }
  frames_.pop(drop(piece_, drop(header_left_, done)));
  return true;
}

ssize_t Sender::send_backlog() const {
  if (piece_.empty()) {
    return send(socket_, frames_.front(), frames_.size(), MSG_NOSIGNAL);
  }
  std::array parts{to_iovec(header_left_), to_iovec(piece_),
                   iovec{frames_.front(), frames_.size()}};
  const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  return sendmsg(socket_, &message, MSG_NOSIGNAL);
}

bool Receiver::receive(LinkEvents& events) {
  // The buffer is empty while a piece arrives, and otherwise holds less than one frame.
  std::byte* target = piece_left_ == 0 ? nullptr : events.locate(region_, offset_, piece_left_);
  ssize_t count = 0;
  if (target == nullptr) {
    const std::size_t wanted = std::max(read_ahead, frame_missing_);
    count = recv(socket_, buffer_.reserve(wanted), wanted, 0);
  } else {
    std::array parts{iovec{target, piece_left_},
                     iovec{buffer_.reserve(read_after_piece), read_after_piece}};
    msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
    count = recvmsg(socket_, &message, 0);
  }
  if (count < 0 && errno == EAGAIN) {
    return false;
  }
  if (count < 0) {
    fail_connection(errno);
  }
  if (count == 0) {
    throw Hangup("its connection closed");
  }

  const auto total = static_cast<std::size_t>(count);
  const std::size_t in_place = target == nullptr ? 0 : std::min(total, piece_left_);
  buffer_.push(total - in_place);
  if (in_place != 0) {
    landed(in_place, events);
  }
  while (!buffer_.empty() && deliver_next(events)) {
  }
  return true;
}

void Receiver::discard() noexcept {
  int unread = 0;
  ioctl(socket_, FIONREAD, &unread);
  for (ssize_t left = unread; left > 0; left -= max_frame) {
    buffer_.pop(buffer_.size());
    recv(socket_, buffer_.front(), max_frame, MSG_TRUNC);  // MSG_TRUNC skips the copy.
  }
}

/// Returns false if what is at the front of the buffer is incomplete.
bool Receiver::deliver_next(LinkEvents& events) {
  const Bytes bytes(buffer_.front(), buffer_.size());
  if (piece_left_ != 0) {
    const std::size_t size = std::min(bytes.size(), piece_left_);
    if (std::byte* target = events.locate(region_, offset_, piece_left_)) {
      std::memcpy(target, bytes.data(), size);
    }
    buffer_.pop(size);
    landed(size, events);
    return true;
  }

  if (bytes.size() < sizeof(Word)) {
    return false;
  }
  const auto word = Reader(bytes).fixed<Word>();
  const bool piece = (word & piece_bit) != 0;
  const std::size_t size = word & ~piece_bit;
  if (size == 0 || size > (piece ? max_piece : max_frame)) {
    fail_malformed("a frame or a write has an impossible size");
  }
  const std::size_t needed = piece ? sizeof(PieceHeader) : sizeof word + size;
  frame_missing_ = needed - std::min(needed, bytes.size());
  if (frame_missing_ != 0) {
    return false;
  }
  buffer_.pop(needed);
  if (piece) {
    const auto header = Reader(bytes).fixed<PieceHeader>();
    region_ = header.region;
    offset_ = header.offset;
    piece_left_ = size;
  } else {
    events.on_frame(bytes.subspan(sizeof word, size));
  }
  return true;
}

void Receiver::landed(std::size_t size, LinkEvents& events) {
  offset_ += size;
  piece_left_ -= size;
  events.on_landed(region_, size);
}

}  // namespace pushmesh::tcp
