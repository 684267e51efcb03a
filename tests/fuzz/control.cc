#include <deque>
#include <optional>

#include "cluster/member_protocol.h"
#include "cluster/scheduler_protocol.h"
#include "fuzz/admission.h"

namespace pushmesh::fuzz {
namespace {

using namespace control;
using namespace std::chrono_literals;

std::optional<Message> checked_decode(Bytes bytes) {
  std::optional<Message> message = decode(text_of(bytes));
  if (message) {
    const std::string again = encode(*message);
    const std::optional<Message> twin = decode(again);
    require(twin && encode(*twin) == again, "a control message survives a round trip");
  }
  return message;
}

/// A scheduler and some nodes, with their messages in flight.
class ControlPlane {
 public:
  explicit ControlPlane(Input& input)
      : input_(input), scheduler_(stated_settings(), {}, capacity, now_) {}

  void act() {
    switch (input_.below(8)) {
      case 0:
        return add_node();
      case 1:
        return tamper();
      case 2:
        return disturb();
      case 3:
        now_ += 1ms * (1 << input_.below(20));
        [[fallthrough]];
      default:
        return step();
    }
  }

 private:
  static constexpr std::int64_t capacity = 64;
  static constexpr std::size_t most_nodes = 6;

  struct InFlight {
    std::size_t node;
    bool to_scheduler;
    Message message;
  };

  Settings stated_settings() {
    Settings settings{.log_level = LogLevel::off};
    const int bits = input_.byte();
    settings.workers = (bits & 3) != 0 ? std::optional(bits & 3) : std::nullopt;
    settings.servers = (bits & 4) != 0 ? std::optional(1) : std::nullopt;
    settings.teams = (bits & 8) != 0 ? 2 : 1;
    settings.team = (bits & 16) != 0 ? "other" : "";
    settings.host_scheduler = (bits & 32) != 0;
    settings.elastic = (bits & 64) != 0;
    return settings;
  }

  void add_node() {
    if (nodes_.size() == most_nodes) {
      return;
    }
    const NodeId id{input_.flag() ? Role::server : Role::worker, input_.below(4) - 1};
    const SchedulerClient::Events events{
        [](const Roster& roster, NodeId self) {
          require(std::ranges::count(roster.members, self, &Member::id) == 1,
                  "a node is in its roster once");
        },
        [](const Status& why) { require(!why.ok(), "a refusal has a cause"); },
        [](NodeId, const Status&) {},
        [](const Member&) {},
        [](const EpochMembers&) {},
        [](Contact, const Status&) {},
        {},
        [](std::int32_t rank, std::uint32_t, const Status& loss) {
          require(rank >= 0 && (loss.ok() || loss.code() == Code::peer_lost),
                  "a worker regroups for a loss, or for none");
        }};
    nodes_.emplace_back(stated_settings(), Member{id, nodes_.size() + 1}, events, now_).dial();
  }

  void tamper() {
    if (flying_.empty()) {
      return;
    }
    InFlight sent = input_.pick(flying_);
    const std::string bytes = encode(sent.message);
    Packet packet(as_bytes(bytes).begin(), as_bytes(bytes).end());
    for (int edits = input_.below(4); edits > 0; --edits) {
      input_.edit(packet);
    }
    if (auto message = checked_decode(packet)) {
      sent.message = std::move(*message);
      sent.to_scheduler = sent.to_scheduler != (input_.below(8) == 1);
      flying_.push_front(std::move(sent));
    }
  }

  void disturb() {
    const auto index = static_cast<std::size_t>(input_.below(most_nodes + 1));
    if (index >= nodes_.size() && input_.flag()) {
      restart_scheduler();
    } else if (index >= nodes_.size()) {
      scheduler_.close(now_);
    } else if (input_.flag()) {
      nodes_[index].regroup({static_cast<std::uint32_t>(input_.below(3)), input_.below(3)});
    } else if (input_.flag()) {
      nodes_[index].leave(now_);
    } else {
      scheduler_.unreachable(std::to_string(index));
    }
  }

  void restart_scheduler() {
    scheduler_ = SchedulerProtocol(stated_settings(), {}, capacity, now_);
    for (MemberProtocol& node : nodes_) {
      node.disconnected();
      if (!node.finished()) {
        node.dial();
      }
    }
  }

  void step() {
    for (InFlight& sent : std::exchange(flying_, {})) {
      if (sent.to_scheduler) {
        scheduler_.receive(std::to_string(sent.node), sent.message, now_);
      } else {
        nodes_[sent.node].receive(std::move(sent.message));
      }
    }
    now_ += 1ms;
    scheduler_.tick(now_);
    for (const auto& [to, message] : scheduler_.take_deliveries()) {
      for (const Connection& connection : to) {
        flying_.push_back({std::stoul(connection), false, message});
      }
    }
    for (std::size_t index = 0; index < nodes_.size(); ++index) {
      nodes_[index].tick(now_);
      for (Message& message : nodes_[index].take_messages()) {
        flying_.push_back({index, true, std::move(message)});
      }
    }
  }

  Input& input_;
  Time now_;
  SchedulerProtocol scheduler_;
  std::deque<MemberProtocol> nodes_;
  std::deque<InFlight> flying_;
};

}  // namespace

void fuzz_control(Input& input) {
  checked_decode(input.rest());
  ControlPlane plane(input);
  for (int actions = 0; actions < 64 && !input.empty(); ++actions) {
    plane.act();
  }
}

}  // namespace pushmesh::fuzz
