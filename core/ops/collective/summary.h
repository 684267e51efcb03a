#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/combine.h"
#include "ops/collective/butterfly.h"
#include "ops/collective/description.h"

namespace pushmesh::collective {

/// What a block of members has called: that of one member at first, and of all in the end. It owns
/// no memory.
struct Summary {
  /// Lists are of varints.
  enum Field : std::uint8_t {
    digest,      ///< That of `first`.
    payload,     ///< A small input, the sum of the block's, or that of the root.
    odd_digest,  ///< That of `odd`. It travels only to explain a mismatch.
    joined,      ///< The members that have called join() instead.
    entries,     ///< An Entry for each caller, where a plan or a check needs them.
    pieces,      ///< Each Piece that this node holds.
    totals,      ///< For an alltoall, the rows that the block sends to each member.
    servers,     ///< For an allreduce, a byte for each server; see Agreement::servers.
    field_count,
  };
  enum Mark : std::uint8_t {
    planned = 1,    ///< Some caller's bytes do not ride along, so a plan moves all.
    on_device = 2,  ///< Some caller's tensors stay there, which calls for larger parts.
    partial = 4,    ///< The payload has been scaled, and is in Description::sum_dtype().
  };
  struct Caller {
    int member = -1;
    std::uint64_t rows = 0;  ///< Where its digest leaves them out.
  };

  [[nodiscard]] std::size_t bound() const;
  void write(Writer& out) const;
  /// The fields then point into the message.
  void read(Reader& in, int members);
  /// Moves the fields to `storage`.
  void keep(std::vector<std::byte>& storage);

  /// Makes it that of no caller. Assigning a new one would be a string instruction, which is slow.
  void clear() {
    first = odd = {};
    priority = INT32_MIN;
    stamp = 0;
    busiest = 0;
    marks = 0;
    for (Bytes& field : fields) {
      field = field.first(0);
    }
  }
  [[nodiscard]] bool has(Mark mark) const { return (marks & mark) != 0; }

  Caller first;
  Caller odd;                 ///< The first whose digest differs from that of `first`.
  std::int32_t priority = 0;  ///< The highest.
  int busiest = 0;            ///< The last of the members with the greatest stamp.
  std::uint64_t stamp = 0;    ///< How many collectives that one has called.
  std::uint8_t marks = 0;
  std::array<Bytes, field_count> fields;
};

/// What differs from caller to caller.
struct Entry {
  static constexpr std::size_t bound = 4 * max_varint_size;
  void write(Writer& out) const;
  static Entry read(Reader& in, int members);

  friend bool operator==(const Entry&, const Entry&) = default;

  int member = 0;
  Ticket ticket = 0;                    ///< 0 for a member that has joined.
  std::uint64_t input = 0;              ///< Its rows; for a scatter, the root's elements.
  std::optional<std::uint64_t> output;  ///< Its elements, if it has an output.
};

/// Rows from one member to another, with their bytes if those are few.
struct Piece {
  static constexpr int everyone = -1;
  static constexpr std::size_t bound = 4 * max_varint_size;  ///< Without `data`.
  void write(Writer& out) const;
  static Piece read(Reader& in, int members);

  int from = 0;
  int to = everyone;
  std::uint64_t rows = 0;
  Bytes data;
};

/// Writes to `storage`, which is made large enough for `bound` bytes, and returns what was written.
template <typename Fill>
Bytes fill_storage(std::vector<std::byte>& storage, std::size_t bound, const Fill& fill) {
  storage.resize(std::max(storage.size(), bound));
  Writer out(storage);
  fill(out);
  return Bytes(storage).first(out.size());
}

/// Merges the summaries of neighbouring blocks. It keeps its buffers from one use to the next.
class Merger {
 public:
  using Parts = std::span<const Summary* const>;

  /// For `step` of `butterfly`, with `parts` in the order of their blocks. The result points into
  /// them and into `storage`. After a single step it has no payload, which is best left where it
  /// is.
  void merge(Parts parts, const Butterfly& butterfly, const Butterfly::Step& step, int members,
             Summary& merged, std::vector<std::byte>& storage);

  /// `summary` with just the pieces that leave on an outbound edge. It is valid until the next
  /// call.
  Summary for_edge(const Summary& summary, const Butterfly& butterfly, int edge, int members);

  /// Adds the payloads of the `parts` that have callers, and finishes `count` elements of the sum
  /// from the `first` on.
  void finish_sum(Parts parts, const Description& call, int members, std::uint64_t first,
                  std::uint64_t count, std::byte* output);

 private:
  void merge_lists(Parts parts, const Butterfly& butterfly, const Butterfly::Step& step,
                   int members, Summary& merged, std::vector<std::byte>& storage);
  void write_list(Summary::Field field, Parts parts, int members, Writer& out);
  void find_terms(Parts parts, const Description& call, std::uint64_t first);

  Description call_;
  std::vector<Term> terms_;
  std::vector<std::uint64_t> numbers_;
  std::vector<std::byte> pieces_;
};

}  // namespace pushmesh::collective
