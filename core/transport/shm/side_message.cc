#include "transport/shm/side_message.h"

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

}  // namespace pushmesh::shm
