#include "cluster/simulation.h"

#include <algorithm>

namespace pushmesh::control {

using namespace std::chrono_literals;

namespace {

template <typename Listener, typename... Arguments>
void notify(const Listener& listener, const Arguments&... arguments) {
  if (listener) {
    listener(arguments...);
  }
}

}  // namespace

void Simulation::start_scheduler(Settings settings, std::int64_t capacity) {
  settings.log_level = LogLevel::off;
  settings.scheduler = address;
  Digest secret{};
  std::ranges::generate(secret, [this] { return static_cast<std::uint8_t>(draw(256)); });
  scheduler_ = std::make_unique<SchedulerProtocol>(settings, secret, capacity, now_);
  serve_scheduler();
  for (Node& node : nodes_) {
    if (node.protocol && node.connection.empty()) {
      dial(node);
    }
  }
}

void Simulation::close_scheduler() {
  scheduler_->close(now_);
  serve_scheduler();
}

void Simulation::kill_scheduler() {
  scheduler_.reset();
  for (auto& [connection, wire] : wires_) {
    wire.open = false;
    to_node(connection, [this](Node& node) { cut(node); });
  }
}

void Simulation::stall_scheduler(Duration duration) {
  stalled_until_ = now_ + duration;
  at(stalled_until_, [this] {
    serve_scheduler();
    for (auto& action : std::exchange(backlog_, {})) {
      to_scheduler(std::move(action));
    }
  });
}

Simulation::Node& Simulation::start(Role role, const Settings& settings,
                                    const Placement& placement) {
  Node& node = nodes_.emplace_back();
  node.incarnation = nodes_.size();
  const Member self{.id = {role, settings.rank.value_or(-1)},
                    .incarnation = node.incarnation,
                    .host = "host",
                    .pid = std::ssize(nodes_),
                    .placement = placement};
  SchedulerClient::Events events{[&node](Roster roster, NodeId id) {
                                   ++node.verdicts;
                                   node.roster = std::move(roster);
                                   node.id = id;
                                   notify(node.listener.assembled, *node.roster, id);
                                 },
                                 [&node](Status why) {
                                   ++node.verdicts;
                                   node.failure = std::move(why);
                                 },
                                 [&node](NodeId id, const Status& why) {
                                   node.departed.emplace(id, why);
                                   notify(node.listener.departed, id, why);
                                 },
                                 [&node](const Member& member) {
                                   node.arrived.push_back(member);
                                   notify(node.listener.arrived, member);
                                 },
                                 [&node](const EpochMembers& epoch_members) {
                                   node.epoch_lists.push_back(epoch_members);
                                   notify(node.listener.regrouped, epoch_members);
                                 },
                                 [&node](Contact contact, const Status& why) {
                                   node.contact = contact;
                                   node.cut_off = why;
                                   notify(node.listener.contact_changed, contact, why);
                                 }};
  events.regrouping = [&node](std::int32_t rank, std::uint32_t epoch, const Status& loss) {
    node.regrouping.emplace(rank, std::pair(epoch, loss));
    notify(node.listener.regrouping, rank, epoch, loss);
  };
  events.lost = [&node] { return node.listener.lost ? node.listener.lost() : node.lost; };
  events.caught_up = [&node](std::uint32_t arrivals) { notify(node.listener.caught_up, arrivals); };
  node.protocol = std::make_unique<MemberProtocol>(settings, self, std::move(events), now_);
  dial(node);
  return node;
}

void Simulation::regroup(Node& node, const Regroup& request) {
  if (node.protocol) {
    node.protocol->regroup(request);
    serve(node);
  }
}

void Simulation::leave(Node& node) {
  if (node.protocol) {
    node.protocol->leave(now_);
    serve(node);
  }
}

void Simulation::kill(Node& node) {
  hang_up(node);
  node.protocol.reset();
}

void Simulation::cut(Node& node) {
  if (node.protocol) {
    node.connection.clear();
    node.protocol->disconnected();
    dial(node);
  }
}

void Simulation::part(Node& node) {
  hang_up(node);
  cut(node);
}

void Simulation::stop(Node& node, bool stopped) {
  node.stopped = stopped;
  if (!stopped) {
    for (const auto& delivery : std::exchange(node.unread, {})) {
      delivery();
    }
    serve(node);
  }
}

void Simulation::inject(const Connection& from, const Message& message) {
  to_scheduler([this, from, message] { scheduler_->receive(from, message, now_); });
}

void Simulation::run(Duration duration) {
  const Time end = now_ + duration;
  while (!events_.empty() && events_.begin()->first <= end) {
    const auto event = events_.extract(events_.begin());
    now_ = event.key();
    event.mapped()();
  }
  now_ = end;
}

void Simulation::at(Time time, std::function<void()> action) {
  events_.emplace(std::max(time, now_), std::move(action));
}

void Simulation::carry(Time& last, std::function<void()> action) {
  last = std::max(last, now_ + (1us * draw(draw(10) == 0 ? 50000 : 500)));
  at(last, std::move(action));
}

void Simulation::to_scheduler(std::function<void()> action) {
  if (now_ < stalled_until_ || !backlog_.empty()) {
    backlog_.push_back(std::move(action));
  } else if (scheduler_) {
    action();
    serve_scheduler();
  }
}

void Simulation::to_node(const Connection& connection, std::function<void(Node&)> action) {
  Wire& wire = wires_.at(connection);
  Node& node = *wire.node;
  auto delivery = [this, &node, connection, action = std::move(action)] {
    if (node.protocol && !node.frozen && node.connection == connection) {
      action(node);
      serve(node);
    }
  };
  carry(wire.last_down, [&node, delivery = std::move(delivery)] {
    if (node.stopped) {
      node.unread.emplace_back(delivery);
    } else {
      delivery();
    }
  });
}

void Simulation::dial(Node& node) {
  if (scheduler_ && !node.protocol->finished()) {
    node.connection = std::to_string(wires_.size());
    wires_[node.connection].node = &node;
    node.protocol->dial();
  }
  serve(node);
}

void Simulation::hang_up(Node& node) {
  if (!node.connection.empty()) {
    Wire& wire = wires_.at(std::exchange(node.connection, {}));
    carry(wire.last_up, [this, &wire] { to_scheduler([&wire] { wire.open = false; }); });
  }
}

void Simulation::serve(Node& node) {
  if (!node.protocol) {
    return;
  }
  node.protocol->tick(now_);
  for (Message& message : node.protocol->take_messages()) {
    if (node.connection.empty()) {
      break;
    }
    if (node.tamper) {
      node.tamper(message);
    }
    Wire& wire = wires_.at(node.connection);
    carry(wire.last_up, [this, &wire, from = node.connection, message] {
      ++scheduler_messages;
      if (wire.open) {
        inject(from, message);
      }
    });
  }
  if (node.protocol->finished()) {
    kill(node);
  } else if (node.protocol->dismissed()) {
    hang_up(node);
    node.protocol->disconnected();
  } else if (const Time next = node.protocol->next_tick();
             next != std::exchange(node.timer, next) && next != never) {
    at(next, [this, &node] {
      if (!node.frozen && !node.stopped) {
        serve(node);
      }
    });
  }
}

void Simulation::serve_scheduler() {
  if (!scheduler_ || now_ < stalled_until_) {
    return;
  }
  scheduler_->tick(now_);
  std::vector<Connection> gone;
  for (const auto& [to, message] : scheduler_->take_deliveries()) {
    rosters_encoded += std::holds_alternative<Roster>(message) ? 1 : 0;
    const std::string bytes = encode(message);
    scheduler_bytes += bytes.size() * to.size();
    const auto shared = std::make_shared<Message>(decode(bytes).value());
    for (const Connection& connection : to) {
      ++scheduler_messages;
      if (wires_.contains(connection) && wires_.at(connection).open) {
        to_node(connection, [shared](Node& node) { node.protocol->receive(*shared); });
      } else {
        gone.push_back(connection);
      }
    }
  }
  for (const Connection& connection : gone) {
    scheduler_->unreachable(connection);
  }
  const Time next = gone.empty() ? scheduler_->next_tick() : now_;
  if (next < scheduler_timer_ || scheduler_timer_ <= now_) {
    scheduler_timer_ = next;
    at(next, [this, next] {
      if (next == scheduler_timer_) {
        serve_scheduler();
      }
    });
  }
}

}  // namespace pushmesh::control
