// Each allocation fails in turn that a node makes when its peers' calls arrive after its own. The
// clock stands still, so a collective that is left to its time-out never ends.
#include "capi/allocator.h"
#include "collective/scenario.h"
#include "engine/fixture.h"

namespace pushmesh {
namespace {

using collective::Kind;

struct Shortage {
  Kind kind;
  std::size_t count;
  int workers;
  NodeId starved;
};

class StarvedTeam : Immovable {
 public:
  explicit StarvedTeam(const Shortage& shortage)
      : shortage_(shortage),
        team_(shortage.workers, 1, Team::anywhere(connector_of(network_)),
              {.log_level = LogLevel::off}) {}

  /// Returns whether there was an `nth` allocation.
  bool run(std::uint64_t nth) {
    team_.settle();
    call_all();
    Actor& starved = shortage_.starved.role == Role::server ? team_.server()
                                                            : team_.worker(shortage_.starved.rank);
    starved.frozen = true;
    std::uint64_t made = 0;
    for (int turn = 0; turn < 5000 && !quiet(); ++turn) {
      team_.step();
      const std::uint64_t before = capi_test::allocations;
      capi_test::doomed_allocation = made < nth ? before + nth - made : 0;
      attempt([&] { starved.context.poll(); });  // An Engine logs what it throws, and goes on.
      capi_test::doomed_allocation = 0;
      made += capi_test::allocations - before;
    }
    check(made >= nth);
    return made >= nth;
  }

 private:
  void call_all() {
    for (int rank = 0; rank < shortage_.workers; ++rank) {
      const Sample& sample =
          samples_.emplace_back(memory_, Place::ordinary,
                                encode(std::vector(shortage_.count, 1.0), "float32"), "float32");
      jobs_.push_back(&team_.keep(
          team_.worker(rank).collectives->submit({shortage_.kind, &sample.tensor()}, {})));
    }
  }

  [[nodiscard]] bool quiet() const {
    return std::ranges::all_of(team_.actors(),
                               [](const auto& actor) { return actor->context.quiet(); });
  }

  void check(bool starved) {
    const double sum = shortage_.kind == Kind::allreduce ? shortage_.workers : 1;
    for (std::size_t rank = 0; rank < jobs_.size(); ++rank) {
      const Operation& job = *jobs_[rank];
      ASSERT_TRUE(job.done()) << "worker " << rank << " waits for " << job.delay();
      if (job.status().ok()) {
        EXPECT_TRUE(samples_[rank].contents() ==
                    encode(std::vector(shortage_.count, sum), "float32"));
      } else {
        EXPECT_TRUE(starved) << job.status();
      }
    }
    EXPECT_TRUE(quiet()) << "the server is left with its share";
  }

  Shortage shortage_;
  SimulatedNetwork network_{1};
  Memory memory_;
  std::deque<Sample> samples_;
  Team team_;
  std::vector<Operation*> jobs_;
};

TEST(StarvedCollective, EndsEverywhere) {
  const NodeId first{Role::worker, 0};
  const NodeId second{Role::worker, 1};
  for (const Shortage& shortage : {Shortage{Kind::allreduce, 4, 3, first},
                                   {Kind::allreduce, 3000, 2, first},
                                   {Kind::allreduce, 3000, 3, second},
                                   {Kind::allreduce, 3000, 2, {Role::server, 0}},
                                   {Kind::allgather, 100, 2, first},
                                   {Kind::allreduce, 4, 9, first},
                                   {Kind::allreduce, 2100, 9, first},
                                   {Kind::allreduce, 2100, 9, second}}) {
    std::uint64_t nth = 1;
    for (bool more = true; more && !HasFailure(); ++nth) {
      SCOPED_TRACE(fmt::format("allocation {} of {}, for {} elements among {} workers", nth,
                               to_string(shortage.starved), shortage.count, shortage.workers));
      more = StarvedTeam(shortage).run(nth);
    }
    EXPECT_GT(nth, 2) << "the library's allocations are not being counted";
  }
}

}  // namespace
}  // namespace pushmesh
