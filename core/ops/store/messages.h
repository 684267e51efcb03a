// The store's protocol. Nodes exchange messages, each a Head and a payload, which MessageStream
// delivers in order. Numbers in payloads are varints unless a type is given.
//
// Tables are cut into one *part* for each server that started the job. Every message is about one
// part, and a request goes to the part's *primary*; see Partition for who that is.
//
//   kind        payload of the request                      payload of the reply
//   open        name (sized), and a declaration or nothing  its declaration, step, cohort, if final
//   pull        keys (u64)                                  their rows
//   push        keys to push and to pull (u64), values      the pulled rows
//   assign      keys (u64), values
//   leave
//   query                                                   rows, bytes, step, copies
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
// A change (push, assign or leave) goes to every part, with no keys if need be, so that all count
// the same steps. `open`, `save`, `restore` and `drop` go to part 0 before the others, so that it
// decides between workers that race.
//
// A snapshot is save, write, commit (part 0 only) and release; see SnapshotFence for what makes it
// consistent. Restoring is restore, load, install, publish and release. Dropping is drop, seal,
// erase and release. Each set has one request id.
//
// These belong to no operation. Fields of the Head are in backquotes.
//
//   kind         from    says
//   hello        worker  To a server that is new: its next change, and the tables that it knows.
//   resume       worker  All its changes before `change` have been sent, and the later ones are of
//                        this Cohort: its id, its cause, and each member's rank and arrival.
//   survey       worker  Its generation, the server to blame, its origins. See LossAgreement.
//   losses       server  That generation, whether the list is complete, the tables that are lost.
//   settle       worker  The same, from all the answers.
//   restored     server  At `publish`, to every worker: the tables of the snapshot.
//   dropped      server  At `seal`, to every worker: the `table`.
//   acknowledge  worker  Answers those two, under their `id`: the tables (u64) that it has left.
//   probe        worker  Asks who the primary is. It has lost the other server's holders whose
//                        arrival is below `change`, so a backup of one of those takes over.
//   fence        worker  Asks the same, and says that the other server goes on alone in `term`.
//   standing     server  Answers those two: `applied` if it is the primary, with `term`, and the
//                        origin in `change`.
//   moved        server  The primary has changed, or a request was dropped for that reason.
//   alone        server  It has lost its backup, whose arrival is `change`.
//   pristine     server  To a server that is new: the job had no tables when it came.
//
// A primary sends its backup a log, and the backup sends the last three:
//
//   follow    A log begins. The origin of its `term` is in `change`.
//   describe  A table's listing and loss; if rows follow, its progress and ledger. `applied` if it
//             has no rows yet.
//   rows      `pushed` keys (u64), and their stored rows. `applied` if they are the last.
//   a change  As the worker sent it, or with the `code` and message of its refusal. `id` is the
//             worker's rank and `lineage` its cohort. `applied` ends a step.
//   forget    The `table` has been dropped.
//   synced    The backup may take over. `applied` and `change` are the Catalog::Standing.
//   confirm   It has so many entries (`change`).
//   declined  Why it has given up its copy of the `table`.
//   departed  It has lost the workers of the rank `id` whose arrival is below `change`.
//
// A server that drains tells the part's other server that it is `leaving`, and waits to hear that
// this one is `staying`.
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
  resume,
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
  probe,
  fence,
  // From servers.
  reply,
  note,
  losses,
  restored,
  dropped,
  standing,
  moved,
  alone,
  // From a primary to its backup.
  follow,
  describe,
  rows,
  forget,
  synced,
  // From a backup.
  confirm,
  declined,
  departed,
  // From either.
  leaving,
  staying,
  pristine,
};

/// Tells the primaries of a part apart.
struct Term {
  bool operator==(const Term&) const = default;

  /// The arrival of the server with whose coming the part last started with no rows.
  std::uint32_t origin = 0;
  std::uint32_t takeovers = 0;  ///< Since then.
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
  std::int32_t part = 0;
  std::uint32_t term = 0;    ///< Term::takeovers of the primary that it is for or from.
  std::uint64_t change = 0;  ///< In a request, the number of this change or of the worker's next.
};

}  // namespace pushmesh::store
