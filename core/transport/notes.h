// Messages of one fixed size, which transports exchange on a new socket while they set a link up.
#pragma once

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <type_traits>

#include "base/status.h"

namespace pushmesh {

/// `result` is that of the send or recv that has just fallen short.
[[noreturn]] inline void fail_during_setup(ssize_t result) {
  if (const int cause = errno; result < 0 && cause != EPIPE && cause != ECONNRESET) {
    fail_system("cannot set up the link", cause);
  }
  fail(Code::peer_lost, "it hung up while the link was set up");
}

/// A new socket's buffer has room for all the notes, so this does not have to wait.
template <typename Note>
void send_note(int socket, const Note& note) {
  static_assert(std::has_unique_object_representations_v<Note>, "padding would leak memory");
  if (const ssize_t count = send(socket, &note, sizeof note, MSG_NOSIGNAL); count != sizeof note) {
    fail_during_setup(count);
  }
}

/// Never reads past a note, since what follows may belong to the link.
template <typename Note>
class NoteReader {
 public:
  /// A whole note, valid until the next call; or null if none has come yet.
  const Note* receive(int socket) {
    const ssize_t count =
        recv(socket, reinterpret_cast<std::byte*>(&note_) + received_, sizeof note_ - received_, 0);
    if (count == 0 || (count < 0 && errno != EAGAIN)) {
      fail_during_setup(count);
    }
    received_ = (received_ + static_cast<std::size_t>(std::max<ssize_t>(count, 0))) % sizeof note_;
    return count > 0 && received_ == 0 ? &note_ : nullptr;
  }

 private:
  Note note_{};
  std::size_t received_ = 0;
};

}  // namespace pushmesh
