#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/node_id.h"
#include "kernels/combine.h"
#include "ops/collective/description.h"
#include "ops/collective/group.h"
#include "ops/collective/messages.h"

namespace pushmesh::collective {

/// Where bytes are at one party.
struct Location {
  enum class Space : std::uint8_t {
    input,
    output,
    staging,  ///< Belongs to the operation for as long as it runs.
    scratch,  ///< Belongs to one unit of summing, which needs credit.
  };

  Space space = Space::input;
  std::uint64_t offset = 0;
  int unit = -1;
};

/// Bytes that exist, or will, at a party.
struct Value {
  int party = 0;
  Location place;
  int step =
      -1;  ///< The step that produces them, if they are this node's and not there from the start.
};

/// Sums within a host and sums across hosts draw on separate credit. The second kind waits for the
/// first, so with one budget it could take all the credit that the first needs.
enum class Level : std::uint8_t { host, job };

/// Each step on a device costs some microseconds whatever its size, so parts are this much larger.
inline constexpr std::uint64_t device_factor = 16;

/// One node's share of a collective, as a graph of steps.
///
/// A planner describes the work of all parties, in an order that is the same everywhere, and the
/// plan keeps what concerns this node. So the nth transfer from A to B is the nth at both.
class Plan {
 public:
  enum class Action : std::uint8_t { admit, release, receive, send, copy, combine };

  struct Party {
    NodeId node;
    Ticket ticket = 0;  ///< 0 until it is known.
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
    int party = 0;   ///< The other end of a transfer.
    Location place;  ///< What is sent, or written.
    /// Of a transfer: one combine reads it, and nothing else, so the sender may lend it instead.
    bool term = false;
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
    int admit = 0;  ///< Its release is the next step.
  };

  void reset();

  // For planners.

  /// Brings `size` bytes to `place` at party `to`.
  Value move(const Value& from, int to, const Location& place, std::uint64_t size);
  /// The same into the scratch of `to`, for the combine that follows. The bytes may stay where they
  /// are, if `to` can read them there.
  Value move_term(const Value& from, int to, std::uint64_t size);
  /// All `terms` are at `party`.
  Value combine(int party, std::span<const Input> terms, const Location& place,
                const Formula& formula);
  /// Starts a unit at `party`, from whose scratch move_term() cuts places.
  void open_unit(int party, Level level, std::uint64_t position);
  /// Counts `size` bytes of the result as final once `value` exists.
  void count_progress(const Value& value, std::uint64_t size);

  int self = 0;
  std::vector<Party> parties;
  std::vector<Step> steps;
  std::vector<Edge> edges;
  std::vector<Input> inputs;
  std::vector<Unit> units;
  std::uint64_t staging_size = 0;
  std::uint64_t total_progress = 0;
  /// Units wait for earlier results to arrive; see Admission.
  bool paced = false;
  std::uint64_t round_size = 0;  ///< Bytes of the result in each round of a paced plan.
  /// How many units of a level may hold scratch at once.
  int depth = 0;

 private:
  int add(const Step& step);
  void order(int first, int second);
  void use(int step, const Value& value);
  Location scratch(int party, std::uint64_t size);
};

// Turns agreed calls into plans.

/// Calls that validate() has passed.
struct Agreement {
  const Group& group;
  const Descriptions& calls;
  std::int32_t servers;  ///< In the team.

  [[nodiscard]] const Description& first() const { return calls[first_present(calls)]; }
};

/// Plans the share of node `self`. The parties are the members that have called, in the group's
/// order, and then any servers that add.
void make_plan(const Agreement& agreement, NodeId self, Plan& plan);

// Its parts, which find the members already among the parties.

void plan_allreduce(const Agreement& agreement, NodeId self, Plan& plan);
void plan_partial_reduction(const Agreement& agreement, Plan& plan);

/// -1 if `node` is not a party.
int party_of(const Plan& plan, NodeId node);

/// The one step of a carried allreduce.
void reduce_eager(const Descriptions& calls, std::byte* output, std::vector<Term>& terms);

}  // namespace pushmesh::collective
