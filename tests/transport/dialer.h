#pragma once

#include <future>
#include <memory>
#include <utility>

#include "transport/connector.h"

namespace pushmesh {

/// A node that only dials, and waits for each link.
class Dialer {
 public:
  explicit Dialer(const Settings& settings)
      : key_(derive_key(settings.token)), connector_(settings, "127.0.0.1") {
    connector_.accept({}, [](const Identity&, std::unique_ptr<Link>) {});
  }

  /// Throws the dial's failure.
  std::unique_ptr<Link> dial(const Identity& self, const Identity& peer, const Addresses& addresses,
                             Duration timeout) {
    const auto outcome = std::make_shared<std::promise<std::pair<std::unique_ptr<Link>, Status>>>();
    auto ended = outcome->get_future();
    const auto on_link = [outcome](const Identity&, std::unique_ptr<Link> link) {
      outcome->set_value({std::move(link), Status()});
    };
    connector_.start_dial({.peer = peer,
                           .addresses = addresses,
                           .deadline = deadline_in(timeout),
                           .guest = Connector::Guest{self, key_, on_link}},
                          [outcome](const Status& why) { outcome->set_value({nullptr, why}); });
    auto [link, failure] = ended.get();
    if (!failure.ok()) {
      throw Error(failure);
    }
    return std::move(link);
  }

 private:
  Digest key_;
  Connector connector_;
};

}  // namespace pushmesh
