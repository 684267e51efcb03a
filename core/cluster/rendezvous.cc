#include "cluster/rendezvous.h"

#include <algorithm>
#include <span>

#include "base/interfaces.h"
#include "base/launchers.h"
#include "base/network.h"
#include "base/text.h"
#include "base/token_file.h"
#include "cluster/bootstrap_store.h"
#include "cluster/keys.h"

namespace pushmesh {
namespace {

/// Readers slow down to this, since all of a large job's look-ups go to one process.
constexpr Duration longest_pause = std::chrono::milliseconds(200);

std::string random_token() {
  return fmt::format("{:016x}{:016x}", control::random_id(), control::random_id());
}

/// The notice's token is only for nodes that were given none.
void follow(std::string_view notice, const Environment& environment, Settings& settings) {
  const std::size_t space = notice.find(' ');
  const std::vector<std::string_view> addresses = split(notice.substr(0, space), ',');
  settings.scheduler = addresses.front();
  for (const std::string_view alias : std::span(addresses).subspan(1)) {
    settings.scheduler_aliases.push_back(parse_endpoint(alias).host);
  }
  if (settings.token.empty() && space != std::string::npos) {
    settings.token = notice.substr(space + 1);
  }
  load_token(environment, settings);
}

std::vector<std::string> own_addresses(const Environment& environment, const Settings& settings) {
  if (!settings.interface.empty()) {
    return {interface_address(settings.interface)};
  }
  return on_one_host(environment) ? std::vector<std::string>{"127.0.0.1"} : outward_addresses();
}

std::string notice_of(const std::vector<std::string>& hosts, std::uint16_t port,
                      const std::string& token) {
  std::string addresses;
  for (const std::string& host : hosts) {
    append_item(addresses, to_string(HostPort{host, port}), ",");
  }
  return addresses + ' ' + token;
}

std::string await_notice(BootstrapStore& board, Duration timeout, const Signal& stop) {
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
  const auto board = open_bootstrap_store(environment);
  settings.beacon = board->guesses_port();
  if (settings.beacon) {
    add_to_job_name(fmt::format("mpirun {:.128}", variable(environment, "PMIX_NAMESPACE")),
                    settings);
  }
  if (!settings.host_scheduler) {
    follow(await_notice(*board, settings.join_timeout, stop), environment, settings);
    return nullptr;
  }
  // A later job of the same mpirun keeps the first one's address, which others may have read.
  if (const auto notice = board->read()) {
    follow(*notice, environment, settings);
    return std::make_unique<Scheduler>(settings);
  }
  const std::string token = random_token();
  const std::vector<std::string> hosts = own_addresses(environment, settings);
  follow(notice_of(hosts, 0, token), environment, settings);
  auto scheduler = std::make_unique<Scheduler>(settings);
  board->post(notice_of(hosts, parse_endpoint(scheduler->address()).port, token));
  return scheduler;
}

}  // namespace pushmesh
