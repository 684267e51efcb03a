#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/immovable.h"
#include "ops/store/declaration.h"
#include "ops/store/router.h"

namespace pushmesh::store {

// Lists of tables, as nodes send them to each other.

struct Listing {
  std::string name;
  Declaration declaration;
  std::set<WorkerId> left;  ///< The workers that are known to have left it.
};

/// Unlike a snapshot, these keep the number of copies, and which fields were stated.
inline constexpr std::size_t stated_declaration_size = declaration_size + 8 + max_varint_size;
void write_stated_declaration(Writer& out, const Declaration& declaration);
Declaration read_stated_declaration(Reader& in);

/// The numbers of `header`, and then `tables`.
std::vector<std::byte> encode_listings(std::initializer_list<std::uint64_t> header,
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

/// Makes all parts agree on the tables that were lost with a primary. A new server knows of no
/// table, so each worker does this before it next uses the store.
///
/// A generation is a set of primaries, and is numbered by the sum of their terms. The first
/// `survey` of a generation tells a part that its tables with one copy are lost. If the sum of the
/// terms' origins has grown, some part has started with no rows, and the others are lost too. The
/// worker then gives every part the union of their `losses`, of which a part takes only the first.
/// No table can be opened, restored or dropped in a generation before some worker has done both.
class LossAgreement : Immovable {
 public:
  LossAgreement(Rpc& client, Router& router) : client_(client), router_(router) {}

  /// Whether the worker may send requests. If not, it has begun an agreement on losses. Each part
  /// has a primary.
  bool ready() { return !due_ || begin(); }
  [[nodiscard]] bool under_way() const { return awaited_ != 0; }

  void on_new_primary(std::int32_t part);
  void on_losses(Reader in);

 private:
  bool begin();
  void tell_all(Kind kind, Bytes payload);

  Rpc& client_;
  Router& router_;
  std::uint64_t generation_ = 0;
  bool due_ = false;
  std::int32_t awaited_ = 0;
  bool complete_ = false;
  std::map<std::string, Listing> lost_;
  std::int32_t newest_ = 0;  ///< The part that began the generation.
};

}  // namespace pushmesh::store
