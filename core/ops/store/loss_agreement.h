#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/immovable.h"
#include "ops/store/declaration.h"
#include "ops/store/rpc.h"

namespace pushmesh::store {

// Lists of tables, as nodes send them to each other.

struct Listing {
  std::string name;
  Declaration declaration;
  std::set<std::int32_t> left;  ///< The workers that are known to have left it.
};

/// Unlike a snapshot, these keep which fields were stated.
inline constexpr std::size_t stated_declaration_size = declaration_size + 8;
void write_stated_declaration(Writer& out, const Declaration& declaration);
Declaration read_stated_declaration(Reader& in);

/// `numbers`, and then `tables`.
std::vector<std::byte> encode_listings(std::initializer_list<std::uint64_t> numbers,
                                       const std::vector<Listing>& tables);
std::vector<Listing> read_listings(Reader& in);

/// How far a synchronous table has come at one server.
struct StepCount {
  std::string table;
  std::uint64_t steps = 0;
  std::uint32_t lineage = 0;
};

std::vector<std::byte> encode_step_counts(const std::vector<StepCount>& counts);
std::vector<StepCount> read_step_counts(Reader& in);

/// Makes all servers agree on the tables that were lost with a server. Servers have no links to
/// each other, and a new one knows of no table, so each worker does this before it next uses the
/// store.
///
/// A generation is the set of servers after a replacement, and is numbered by that arrival. The
/// first `survey` of a generation tells a server that all it has is lost. The worker then gives
/// every server the union of their `losses`, of which a server takes only the first. No table can
/// be opened, restored or dropped in a generation before some worker has done both.
class LossAgreement : Immovable {
 public:
  explicit LossAgreement(Rpc& client);

  /// Whether the worker may send requests. If not, it has begun an agreement on losses.
  bool ready() { return !due_ || begin(); }
  [[nodiscard]] bool under_way() const { return awaited_ != 0; }

  void on_newcomer(std::int32_t server);
  void on_losses(Reader in);

 private:
  bool begin();
  void tell_all(Kind kind, Bytes payload);

  Rpc& client_;
  std::uint32_t generation_ = 0;
  bool due_ = false;
  std::int32_t awaited_ = 0;
  bool complete_ = false;
  std::map<std::string, Listing> lost_;
  std::int32_t newest_ = 0;  ///< The server that began the generation.
};

}  // namespace pushmesh::store
