#include "transport/shm/side_channel.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "base/status.h"

namespace pushmesh::shm {
namespace {

/// Room for exactly one descriptor, so that the kernel closes any more that a peer sends.
struct alignas(cmsghdr) Control {
  std::array<char, CMSG_LEN(sizeof(int))> bytes;
};

}  // namespace

bool send_note(int socket, Topic topic, std::uint64_t segment, int file) {
  std::array parts{iovec{&topic, sizeof topic}, iovec{&segment, segment == 0 ? 0 : sizeof segment}};
  msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  Control control{};
  if (file >= 0) {
    message.msg_control = &control;
    message.msg_controllen = control.bytes.size();
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_len = control.bytes.size();
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &file, sizeof file);
  }
  return sendmsg(socket, &message, MSG_NOSIGNAL) > 0;
}

SideMessage receive_note(int socket) {
  SideMessage note;
  std::array parts{iovec{&note.topic, sizeof note.topic},
                   iovec{&note.segment, sizeof note.segment}};
  Control control{};
  msghdr message{.msg_iov = parts.data(),
                 .msg_iovlen = parts.size(),
                 .msg_control = &control,
                 .msg_controllen = control.bytes.size()};
  ssize_t count = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
  if (count < 0 && errno == ECONNRESET) {
    // Reported once, ahead of the notes that the peer sent before it went.
    count = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
  }
  if (count <= 0) {
    return {count < 0 && errno == EAGAIN ? Topic::nothing : Topic::hang_up};
  }
  const cmsghdr* rights = CMSG_FIRSTHDR(&message);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
      rights->cmsg_len == control.bytes.size()) {
    int file = -1;
    std::memcpy(&file, CMSG_DATA(rights), sizeof file);
    note.file = Descriptor(file, "cannot receive shared memory");
  }
  return note;
}

std::shared_ptr<Segment> map_note(const SideMessage& note) {
  if (!note.file) {
    fail_system("cannot receive shared memory", EMFILE);
  }
  return Segment::map(note.file);
}

namespace {

/// A piece takes microseconds, but on a crowded host its writer may have to wait for a core.
constexpr auto patience_for_a_piece = std::chrono::milliseconds(500);

/// More than a socket holds, so one call reads all that was sent before it, and yet it ends.
constexpr int max_notes = 1 << 16;

}  // namespace

[[gnu::noinline]] void SideChannel::ring_doorbell() {
  // One byte for each sleep. If the socket is full, the peer wakes anyway.
  if (peer_.armed.exchange(0) != 0) {
    send_note(socket(), Topic::doorbell);
  }
}

void SideChannel::copy_to_peer(std::byte* to, const std::byte* from, std::size_t size,
                               std::uint64_t region_size) {
  // Dekker's protocol with close(): each sets its own word, then reads the other's.
  own_.writing.store(1);
  if (!peer_closed()) {
    copier_.copy(to, from, size, region_size);
  }
  own_.writing.store(0, std::memory_order_release);
}

bool SideChannel::offer(Segment& segment) {
  if (offered_.contains(segment.id())) {
    return true;
  }
  if (!send_note(socket(), Topic::offer, segment.id(), segment.fd())) {
    return false;
  }
  offered_.emplace(segment.id(), segment.weak_from_this());
  return true;
}

Buffer SideChannel::view(std::uint64_t segment, std::uint64_t offset, std::uint64_t size) {
  auto found = mapped_.find(segment);
  if (found == mapped_.end()) {
    read_notes();  // A segment is sent before anything names it.
    found = mapped_.find(segment);
  }
  if (found == mapped_.end() || !found->second) {
    return {};
  }
  Segment& memory = *found->second;
  if (offset > memory.size() || size > memory.size() - offset) {
    fail_malformed("a write reaches outside its shared memory");
  }
  return {memory.data() + offset, size, &memory};
}

void SideChannel::read_notes() {
  for (int count = 0; count < max_notes && !hung_up_; ++count) {
    const SideMessage note = receive_note(socket());
    switch (note.topic) {
      case Topic::nothing:
        return;
      case Topic::hang_up:
        hung_up_ = true;
        break;
      case Topic::doorbell:
        break;
      case Topic::offer:
        map(note);
        break;
      case Topic::forget:
        mapped_.erase(note.segment);
        break;
      default:
        fail_malformed("an unknown note came over its socket");
    }
  }
}

void SideChannel::map(const SideMessage& note) {
  std::shared_ptr<Segment>& mapping = mapped_[note.segment];
  try {
    mapping = map_note(note);
  } catch (const Error& error) {
    mapping_failure_ = error.what();  // Most writes can do without.
  }
}

void SideChannel::sweep() {
  std::erase_if(offered_, [this](const auto& entry) {
    return entry.second.expired() && send_note(socket(), Topic::forget, entry.first);
  });
}

bool SideChannel::try_close() noexcept {
  if (!socket_) {
    return true;
  }
  if (closing_deadline_ == never) {
    own_.closed.store(1);
    closing_deadline_ = deadline_in(patience_for_a_piece);
  }
  // With no events asked for, poll() reports only that the peer's end has closed.
  pollfd death{socket(), 0, 0};
  if (peer_.writing.load() != 0 && poll(&death, 1, 0) <= 0) {
    if (Clock::now() < closing_deadline_) {
      return false;
    }
    peer_stuck_ = peer_.writing.load() != 0;
  }
  socket_.reset();
  mapped_.clear();
  offered_.clear();
  return true;
}

bool SideChannel::close() noexcept {
  while (!try_close()) {
    poll(nullptr, 0, 1);
  }
  return !peer_stuck_;
}

}  // namespace pushmesh::shm
