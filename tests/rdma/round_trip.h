#pragma once

#include "support/failure.h"
#include "support/sample.h"
#include "support/team.h"

namespace pushmesh {

/// Links a team's nodes through the guest's two devices.
inline LinkPair over_softroce(NodeId /*one*/, NodeId /*other*/) {
  return connect_over_rdma("rxe0", "rxe1");
}

/// Has worker 0 exchange with server 0, and checks the bytes that each gets.
inline void round_trip(Team& team, const Sample& push, const Sample& pull, const Sample& reply) {
  Operation& call = team.push_pull({{push.tensor()}, {pull.tensor()}});
  exchange::Request& request = team.receive();
  EXPECT_TRUE(contents_of(*request.info.push, team.server().memory()) == push.contents());
  EXPECT_THAT(team.wait(team.respond(request, {reply.tensor()})), IsOk());
  team.release(request);
  EXPECT_THAT(team.wait(call), IsOk());
  EXPECT_TRUE(pull.contents() == reply.contents());
}

}  // namespace pushmesh
