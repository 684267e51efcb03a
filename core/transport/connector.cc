#include "transport/connector.h"

#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <optional>
#include <sstream>

#include "base/network.h"
#include "base/status.h"
#include "base/text.h"
#include "transport/acceptor.h"
#include "transport/connect_attempt.h"

namespace pushmesh {
namespace {

/// A transport that this node listens on.
struct Offer {
  Offer(const char* kind, std::unique_ptr<Transport> opened)
      : name(kind), transport(std::move(opened)) {}

  const char* name;
  std::unique_ptr<Transport> transport;
  std::atomic<bool> warned = false;
};

/// How long a peer's first address has to itself. That outlasts one lost packet, so that chance
/// puts no link on a slower network; but not while first addresses are known to fail.
constexpr Duration usual_head_start = std::chrono::milliseconds(1500);
constexpr Duration short_head_start = std::chrono::milliseconds(50);

std::vector<std::string> in_dialling_order(std::string_view list, const std::string& reachable) {
  const std::vector<std::string_view> items = split(list, ',');
  std::vector<std::string> addresses(items.begin(), items.end());
  if (addresses.size() > 1) {
    const auto known = std::ranges::find(addresses, reachable, [](const std::string& address) {
      return parse_endpoint(address).host;
    });
    if (known != addresses.end()) {
      std::rotate(addresses.begin(), known, std::next(known));
    }
  }
  return addresses;
}

}  // namespace

struct Connector::State {
  Settings settings;
  Log log;
  Digest key;
  std::string reachable;
  std::atomic<bool> diverted = false;  ///< The last link was not made at the first address.
  std::list<Offer> offers;
  std::optional<Acceptor> acceptor;
};

Connector::Connector(const Settings& settings, const std::vector<std::string>& hosts,
                     std::string reachable)
    : state_(new State{settings, Log(settings.log_level), derive_key(settings.token),
                       std::move(reachable)}) {
  const bool automatic = settings.transport == "auto";
  for (const TransportKind& kind : transport_kinds()) {
    if (!automatic && settings.transport != kind.name) {
      continue;
    }
    try {
      state_->offers.emplace_back(kind.name, kind.open(settings, hosts));
    } catch (const Error& error) {
      if (!automatic || &kind == &transport_kinds().back() ||
          error.status().code() == Code::invalid_argument) {
        throw;
      }
      state_->log(LogLevel::info, "transport {} is unavailable: {}", kind.name, error.what());
    }
  }
}

Connector::~Connector() = default;

Addresses Connector::addresses() const {
  Addresses addresses;
  for (const Offer& offer : state_->offers) {
    addresses[offer.name] = offer.transport->address();
  }
  return addresses;
}

void Connector::accept(const Identity& self, OnLink on_link) {
  std::vector<const Transport*> transports;
  for (const Offer& offer : state_->offers) {
    transports.push_back(offer.transport.get());
  }
  state_->acceptor.emplace(state_->settings, std::move(transports), self, std::move(on_link));
}

void Connector::stop_listening() {
  state_->acceptor.reset();
  for (const Offer& offer : state_->offers) {
    shutdown(offer.transport->listener(), SHUT_RDWR);
  }
}

std::unique_ptr<Link> Connector::dial(const Identity& self, const Identity& peer,
                                      const Addresses& addresses, Time deadline,
                                      const Signal& stop) {
  std::string message = fmt::format("cannot connect to {}", to_string(peer.node));
  Code code = Code::unavailable;
  for (Offer& offer : state_->offers) {
    const auto address = addresses.find(offer.name);
    if (address == addresses.end()) {
      message += fmt::format("; {}: it does not offer this transport", offer.name);
      continue;
    }
    ConnectAttempt call({*offer.transport, state_->key, self, peer},
                        in_dialling_order(address->second, state_->reachable),
                        state_->diverted ? short_head_start : usual_head_start);
    try {
      auto link = call.run(deadline, stop);
      state_->diverted = call.diverted();
      return link;
    } catch (const Error& error) {
      code = error.status().code();
      if (code == Code::closed) {
        throw;
      }
      message += fmt::format("; {}: {}", offer.name, error.what());
      if (code == Code::timeout || (code == Code::mismatch && !call.proven())) {
        throw Error(Status(code, message, peer.node));  // No other transport would do better.
      }
      if (call.proven() && &offer != &state_->offers.back() && !offer.warned.exchange(true)) {
        state_->log(LogLevel::warning, "cannot use {} with {}, so trying a slower transport: {}",
                    offer.name, to_string(peer.node), error.what());
      }
    }
  }
  if (state_->settings.transport != "auto") {
    message += fmt::format(" (PUSHMESH_TRANSPORT={} allows no other; auto would)",
                           state_->settings.transport);
  }
  throw Error(Status(code, message, peer.node));
}

std::vector<TransportReport> report_transports() {
  std::vector<TransportReport> reports;
  for (const TransportKind& kind : transport_kinds()) {
    try {
      reports.push_back({kind.name, true, kind.report()});
    } catch (const Error& error) {
      reports.push_back({kind.name, false});
      std::istringstream lines(error.what());
      for (std::string line; std::getline(lines, line);) {
        reports.back().details.push_back(line);
      }
    }
  }
  return reports;
}

}  // namespace pushmesh
