#include "cluster/rendezvous.h"

#include <algorithm>

#include "base/interfaces.h"
#include "base/network.h"
#include "cluster/keys.h"
#include "cluster/noticeboard.h"

namespace pushmesh {
namespace {

/// Readers slow down to this, since all of a large job's look-ups go to one process.
constexpr Duration longest_pause = std::chrono::milliseconds(200);

std::string random_token() {
  return fmt::format("{:016x}{:016x}", control::random_id(), control::random_id());
}

/// The notice's token is only for nodes that were given none.
void follow(const std::string& notice, Settings& settings) {
  const std::size_t space = notice.find(' ');
  settings.scheduler = notice.substr(0, space);
  if (settings.token.empty() && space != std::string::npos) {
    settings.token = notice.substr(space + 1);
  }
}

std::string own_address(const Environment& environment, const Settings& settings,
                        const Signal& stop) {
  if (!settings.interface.empty()) {
    Settings alone = settings;
    alone.scheduler.clear();
    return advertised_address(alone, never, stop);
  }
  return on_one_host(environment) ? "127.0.0.1" : outward_address();
}

std::string await_notice(Noticeboard& board, Duration timeout, const Signal& stop) {
  const Time deadline = deadline_in(timeout);
  for (Duration pause = std::chrono::milliseconds(2);; pause = std::min(2 * pause, longest_pause)) {
    if (auto notice = board.read()) {
      return std::move(*notice);
    }
    if (Clock::now() >= deadline) {
      throw Error({Code::peer_lost,
                   fmt::format("worker 0, which runs the scheduler under mpirun, did not start "
                               "within {:g} s (join_timeout)",
                               to_seconds(timeout)),
                   {Role::worker, 0}});
    }
    stop.wait(std::min(deadline, deadline_in(pause)));
    if (stop.raised()) {
      fail(Code::closed, "this node was closed before its job had assembled");
    }
  }
}

}  // namespace

std::unique_ptr<Scheduler> meet_through_mpirun(const Environment& environment, Settings& settings,
                                               const Signal& stop) {
  const auto board = open_noticeboard(environment);
  if (!settings.host_scheduler) {
    follow(await_notice(*board, settings.join_timeout, stop), settings);
    return nullptr;
  }
  // A later job of the same mpirun keeps the first one's address, which others may have read.
  if (const auto notice = board->read()) {
    follow(*notice, settings);
    return std::make_unique<Scheduler>(settings);
  }
  const std::string token = random_token();
  follow(to_string(Endpoint{own_address(environment, settings, stop)}) + ' ' + token, settings);
  auto scheduler = std::make_unique<Scheduler>(settings);
  settings.scheduler = scheduler->address();
  board->post(settings.scheduler + ' ' + token);
  return scheduler;
}

}  // namespace pushmesh
