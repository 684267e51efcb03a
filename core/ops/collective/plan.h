#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/node_id.h"
#include "base/recycling.h"
#include "kernels/combine.h"

namespace pushmesh::collective {

/// Where bytes are at one party.
struct Location {
  enum class Space : std::uint8_t {
    input,
    output,
    staging,  ///< Belongs to the operation for as long as it runs.
    scratch,  ///< Belongs to one unit, which needs credit.
  };

  [[nodiscard]] Location operator+(std::uint64_t bytes) const {
    return {space, offset + bytes, unit};
  }

  Space space = Space::input;
  std::uint64_t offset = 0;
  int unit = -1;
};

/// Bytes that exist, or will, at a party: a member by its index, or a server by its rank plus the
/// size of the group.
struct Value {
  int party = 0;
  Location place;
  /// The step that produces them, if they are this node's and not there from the start.
  int step = -1;
};

/// Work within a host and sums across hosts draw on separate credit. The second kind waits for the
/// first, so with one budget it could take all the credit that the first needs.
enum class Level : std::uint8_t { host, job };

/// Each step on a device costs some microseconds whatever its size, so parts are this much larger.
inline constexpr std::uint64_t device_factor = 16;

/// One node's share of a collective, as a graph of steps. It names no buffer and no ticket, so any
/// number of operations can follow it, also at once.
///
/// A planner describes transfers in an order that is the same everywhere, and may leave out those
/// of other nodes; the plan keeps what concerns this one. So the nth transfer from A to B is the
/// nth at both.
class Plan {
 public:
  enum class Action : std::uint8_t { admit, release, receive, send, copy, combine, join };

  /// Another party that this node deals with.
  struct Partner {
    int party = 0;
    NodeId node;
    std::vector<int> sends;  ///< Steps.
    std::vector<int> receives;
    bool queried = false;   ///< It gets no grant from this node, and so a query instead.
    bool listener = false;  ///< It is told of a failure even if no transfer is left.
  };

  struct Input {
    Value value;
    Dtype dtype{};
    double scale = 1;
  };

  struct Formula {
    Reduction reduction = Reduction::sum;
    Dtype dtype{};
    std::uint64_t count = 0;
    double scale = 1;
    std::uint32_t divisor = 1;
  };

  struct Step {
    Action action{};
    /// Of a transfer: one combine reads it, and nothing else, so the sender may lend it instead.
    bool term = false;
    bool announced = false;    ///< Its sender goes first, and may use a pre-posted buffer.
    int partner = 0;           ///< The other end of a transfer.
    std::uint32_t number = 0;  ///< Among the transfers in its direction with that partner.
    Location place;            ///< What is sent, or written.
    std::uint64_t size = 0;
    std::uint32_t waits = 0;
    int first_edge = -1;
    int last_edge = -1;
    std::uint32_t first_input = 0;
    std::uint32_t input_count = 0;
    Formula formula;
    std::uint64_t progress = 0;  ///< Bytes of the result that are final once it is done.
  };

  struct Edge {
    int to;
    int next;
  };

  struct Unit {
    Level level{};
    std::uint64_t position = 0;  ///< Bytes of the result in the rounds before its own.
    std::uint64_t size = 0;
    int admit = 0;                ///< Its release is the next step.
    std::uint64_t in_flight = 0;  ///< Bytes that need credit too, though no scratch.
  };

  /// -1 if `node` is not a partner.
  [[nodiscard]] int partner_of(NodeId node) const;

  // For planners.

  /// Starts again, as the plan of party `own` among `parties`.
  void reset(int own, int parties);
  /// Brings `size` bytes to `place` at party `to`.
  Value move(const Value& from, int to, const Location& place, std::uint64_t size);
  /// The same into the scratch of `to`, for the combine that follows. The bytes may stay where they
  /// are, if `to` can read them there.
  Value move_term(const Value& from, int to, std::uint64_t size);
  /// The same as move(), but granted only when `to` has credit, so that links' queues stay short.
  /// `from` must not wait for credit itself.
  Value move_paced(const Value& from, int to, const Location& place, std::uint64_t size);
  /// All `terms` are at `party`.
  Value combine(int party, std::span<const Input> terms, const Location& place,
                const Formula& formula);
  /// The bytes from `place` on, once all `parts` of them have come to `party`.
  Value join(int party, std::span<const Value> parts, const Location& place);
  /// Starts a unit at `party`, from which scratch() and move_term() cut places.
  void open_unit(int party, Level level, std::uint64_t position = 0);
  Location scratch(int party, std::uint64_t size);
  Location stage(int party, std::uint64_t size);
  /// Counts `size` bytes of the result as final once `value` exists.
  void count_progress(const Value& value, std::uint64_t size);
  /// The index among `partners`, to which it is added if need be.
  int add_partner(int party);
  /// Ends the planning. A party below `ranks.size()` is that worker, and the rest are servers.
  void name_partners(std::span<const std::int32_t> ranks);

  int self = 0;
  ReusedVector<Partner> partners;
  std::vector<Step> steps;
  std::vector<Edge> edges;
  std::vector<Input> inputs;
  std::vector<Unit> units;
  /// The ranks of those that this node dispatches; while it is planned, of all that add.
  std::vector<std::int32_t> servers;
  int server_rail = -1;  ///< One whose members all send to the first of those.
  std::uint64_t staging_size = 0;
  std::uint64_t total_progress = 0;
  /// Units wait for earlier results to arrive; see Admission.
  bool paced = false;
  std::uint64_t round_size = 0;  ///< Bytes of the result in each round of a paced plan.
  /// How many units of a level may hold scratch at once.
  int depth = 0;

 private:
  int add(const Step& step);
  int add_transfer(Action action, int party, const Location& place, std::uint64_t size);
  void order(int first, int second);
  void use(int step, const Value& value);

  std::vector<int> partner_by_party_;
  std::vector<int> by_node_;  ///< Partners, ascending.
};

}  // namespace pushmesh::collective
