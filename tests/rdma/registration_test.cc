// Each registration of memory fails in turn. It runs in the guest, linked with --wrap=dlvsym.
#include <infiniband/verbs.h>

#include <atomic>
#include <cerrno>
#include <string_view>
#include <utility>

#include "rdma/round_trip.h"
#include "support/failure.h"
#include "support/sample.h"
#include "support/team.h"

namespace pushmesh {
namespace {

decltype(&ibv_reg_mr_iova2) real_register = nullptr;
decltype(&ibv_dereg_mr) real_deregister = nullptr;
std::atomic<int> until_refusal = 0;
std::atomic<int> registered = 0;

ibv_mr* register_or_refuse(ibv_pd* domain, void* data, std::size_t size, std::uint64_t address,
                           unsigned access) {
  if (--until_refusal == 0) {
    errno = ENOMEM;
    return nullptr;
  }
  ++registered;
  return real_register(domain, data, size, address, access);
}

int deregister(ibv_mr* memory) {
  --registered;
  return real_deregister(memory);
}

void exchange_through(Team& team, Place place) {
  constexpr std::uint64_t size = 300'000;
  const Sample push(team.worker().memory(), place, pattern(size, 1));
  const Sample pull(team.worker().memory(), place, Contents(size));
  const Sample reply(team.server().memory(), place, pattern(size, 2));
  round_trip(team, push, pull, reply);
}

TEST(Registration, ARefusalFailsALinksSetUpOrIsMadeUpForByCopying) {
  int unlinked = 0;
  int nth = 0;
  while (until_refusal <= 0) {
    SCOPED_TRACE(testing::Message() << "registration " << ++nth);
    until_refusal = nth;
    const Status outcome = thrown_by([] {
      Team team(1, 1, over_softroce);
      exchange_through(team, Place::ordinary);
      exchange_through(team, Place::alloc);
    });
    if (!outcome.ok()) {
      EXPECT_THAT(outcome.message(),
                  testing::ContainsRegex("register a link's buffers.*Cannot allocate memory"));
      ++unlinked;
    }
    EXPECT_EQ(registered, 0);
  }
  until_refusal = 0;
  EXPECT_GT(unlinked, 0);
  EXPECT_GT(nth - 1, unlinked) << "no tensor's registration was refused";
}

}  // namespace
}  // namespace pushmesh

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" void* __real_dlvsym(void* library, const char* name, const char* version);

extern "C" void* __wrap_dlvsym(void* library, const char* name, const char* version) {
  void* found = __real_dlvsym(library, name, version);
  if (std::string_view(name) == "ibv_reg_mr_iova2") {
    pushmesh::real_register = reinterpret_cast<decltype(pushmesh::real_register)>(found);
    return reinterpret_cast<void*>(pushmesh::register_or_refuse);
  }
  if (std::string_view(name) == "ibv_dereg_mr") {
    pushmesh::real_deregister = reinterpret_cast<decltype(pushmesh::real_deregister)>(found);
    return reinterpret_cast<void*>(pushmesh::deregister);
  }
  return found;
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
