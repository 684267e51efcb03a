// The store's protocol. Workers and servers exchange messages, each a Head and a payload, which
// MessageStream delivers in order. Numbers in payloads are varints unless a type is given.
//
//   kind        payload of the request                      payload of the reply
//   open        name (sized), and a declaration or nothing  its declaration, its step, if final
//   pull        keys (u64)                                  their rows
//   push        keys to push and to pull (u64), values      the pulled rows
//   assign      keys (u64), values
//   leave
//   query                                                   rows, bytes, step
//   invalidate  why the table is lost
//   save        name (sized)                                for each worker, the changes received
//   write       token (u64), each worker's cut, new rates   synchronous tables' steps, the shard's
//                                                           entry in the manifest
//   commit      each shard's entry
//   restore     name (sized)
//   load                                                    the snapshot's token (u64)
//   install
//   publish
//   drop        the table's name (sized)
//   seal
//   erase
//   release
//
// Each of those gets one reply, whose payload is a message if its code is not ok. A `note` may come
// first, which says what the request is waiting for. Nothing is ever withdrawn: payloads are the
// library's own memory, so a cancelled operation simply ignores its replies.
//
// A change (push, assign or leave) goes to every server, with no keys if need be, so that all count
// the same steps. `open`, `save`, `restore` and `drop` go to server 0 before the others, so that it
// decides between workers that race.
//
// A snapshot is save, write, commit (server 0 only) and release; see SnapshotFence for what makes
// it consistent. Restoring is restore, load, install, publish and release. Dropping is drop, seal,
// erase and release. Each set has one request id.
//
// These belong to no operation:
//
//   kind         from    payload
//   hello        worker  To a server that is new: the changes that it has sent, the tables it
//   knows. survey       worker  Its generation of servers. See LossAgreement for this and the next
//   two. losses       server  That generation, whether the list is complete, the tables that are
//   lost. settle       worker  The same, from all the answers. restored     server  At `publish`,
//   to every worker: the tables of the snapshot. dropped      server  At `seal`, to every worker.
//   The Head names the table. acknowledge  worker  Answers those two, under their id: the tables
//   (u64) that it has left.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/status.h"

namespace pushmesh::store {

enum class Kind : std::uint8_t {
  open,
  pull,
  push,
  assign,
  leave,
  query,
  invalidate,
  hello,
  survey,
  settle,
  acknowledge,
  save,
  write,
  commit,
  restore,
  load,
  install,
  publish,
  drop,
  seal,
  erase,
  release,
  // From servers.
  reply,
  note,
  losses,
  restored,
  dropped,
};

/// Bounds a worker's operations that servers have yet to answer, cancelled ones included, and so
/// what it can make them hold.
inline constexpr std::size_t max_unanswered = 16384;

/// Ends the message of each error about a table that has lost rows.
inline constexpr const char* remedy_for_loss = "restore a snapshot, or drop the table";

inline bool is_change(Kind kind) { return kind >= Kind::push && kind <= Kind::leave; }

struct Head {
  /// Of a request for a table.
  [[nodiscard]] std::uint64_t key_count() const {
    return std::uint64_t{pushed} + (same_keys != 0 ? 0 : pulled);
  }
  [[nodiscard]] std::uint64_t payload_size(std::uint64_t row_bytes) const {
    return key_count() * sizeof(std::uint64_t) + pushed * row_bytes;
  }

  std::uint32_t id = 0;
  Kind kind{};
  Code code = Code::ok;
  std::uint8_t same_keys = 0;  ///< 1 if the keys to push are also pulled, and are sent once.
  std::uint8_t applied = 0;    ///< 1 in the reply to a change that the server has made.
  std::uint32_t pushed = 0;    ///< How many keys.
  std::uint32_t pulled = 0;
  std::uint64_t table = 0;          ///< The hash of its name.
  std::uint64_t learning_rate = 0;  ///< The bits of a double.
  /// Tells the restores of a table apart, so that news of its old rows cannot harm the new ones.
  std::uint32_t lineage = 0;
  std::int32_t culprit = -1;  ///< Whom a failure is about: workers by rank, then servers.
};

}  // namespace pushmesh::store
