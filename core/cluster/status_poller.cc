#include "cluster/status_poller.h"

#include <algorithm>

#include "monitor/timeline.h"

namespace pushmesh::control {
namespace {

using monitor::nanoseconds;

/// How long a survey waits for a node, and for one that has already let one wait in vain.
constexpr Duration answer_time = std::chrono::seconds(1);
constexpr Duration silent_answer_time = std::chrono::milliseconds(100);

constexpr std::size_t most_rounds = 8;
constexpr std::size_t largest_survey = max_scheduler_message / 2;
constexpr std::size_t part_size = max_node_message * 3 / 4;

/// For all nodes together, each time that they are asked.
constexpr std::size_t span_budget = std::size_t{1} << 18;

/// Nodes stop recording this long after their scheduler has stopped asking.
constexpr std::uint32_t timeline_watch_ms = 60'000;

std::uint32_t spans_for_each(std::size_t nodes) {
  return static_cast<std::uint32_t>(
      std::min(span_budget / std::max<std::size_t>(nodes, 1), monitor::max_spans));
}

}  // namespace

void StatusPoller::receive(const Connection& from, const Message& message, Time now) {
  if (const auto* const inquiry = std::get_if<Inquiry>(&message)) {
    on_inquiry(from, *inquiry, now);
  } else if (const auto* const part = std::get_if<Answer>(&message)) {
    on_part(from, *part, now);
  } else if (std::holds_alternative<Leave>(message)) {
    for (auto& [id, round] : rounds_) {
      round.expected -= round.awaited.erase(from) != 0 && !silent_.contains(from) ? 1 : 0;
    }
    fetching_.erase(from);
  }
}

void StatusPoller::on_inquiry(const Connection& from, const Inquiry& inquiry, Time now) {
  if (rounds_.size() >= most_rounds) {
    deliveries_.push_back(
        {{from},
         Refusal{Code::unavailable,
                 fmt::format("the scheduler is answering {} other observers", most_rounds)}});
  } else {
    survey(inquiry.query, now, [this, from](const monitor::Survey& found) {
      deliveries_.push_back({{from}, Findings{monitor::encode(found)}});
    });
  }
}

void StatusPoller::survey(monitor::Query query, Time now, Reply reply) {
  forget_the_departed();
  Round& round = rounds_[++rounds_begun_];
  round = {.survey = {metrics_, nanoseconds(now)}, .began = now, .reply = std::move(reply)};
  std::vector<Connection> nodes;
  protocol_.for_each_team([&](const std::string& name, const Team& team) {
    round.survey.teams.push_back({name, team.assembled(), team.size().workers.value_or(0),
                                  team.size().servers.value_or(0), protocol_.missing_from(name)});
    for (Connection& connection : team.connections()) {
      if (auto node_info = protocol_.sight(connection)) {
        // A newcomer may have taken a spare rank.
        monitor::TeamFacts& facts = round.survey.teams.back();
        std::int32_t& ranks = node_info->id.role == Role::worker ? facts.workers : facts.servers;
        if (team.assembled()) {
          ranks = std::max(ranks, node_info->id.rank + 1);
        }
        round.awaited[connection] = round.survey.nodes.size();
        round.survey.nodes.push_back(std::move(*node_info));
        nodes.push_back(std::move(connection));
      }
    }
  });
  count_expected(round);
  query.most_spans = spans_for_each(nodes.size());
  deliveries_.push_back({std::move(nodes), Question{rounds_begun_, nanoseconds(now), query}});
}

void StatusPoller::count_expected(Round& round) const {
  round.expected = static_cast<std::size_t>(std::ranges::count_if(
      round.awaited, [this](const auto& entry) { return !silent_.contains(entry.first); }));
}

void StatusPoller::forget_the_departed() {
  const auto departed = [this](const Connection& node) { return !protocol_.sight(node); };
  std::erase_if(silent_, departed);
  std::erase_if(fetching_, [&](const auto& entry) { return departed(entry.first); });
  std::erase_if(drafts_, [&](const auto& entry) { return departed(entry.first); });
}

std::vector<Connection> StatusPoller::members() const {
  std::vector<Connection> all;
  protocol_.for_each_team([&](const std::string& /*name*/, const Team& team) {
    if (team.assembled()) {
      std::ranges::move(team.connections(), std::back_inserter(all));
    }
  });
  return all;
}

void StatusPoller::fetch_spans(std::vector<Connection> nodes, Time now) {
  if (!recorder_) {
    return;
  }
  const monitor::Query query{timeline_watch_ms, timeline_reader, spans_for_each(nodes.size())};
  // Questions must not pile up at a node that is frozen.
  std::erase_if(nodes, [&](const Connection& node) {
    return !fetching_.emplace(node, nanoseconds(now)).second;
  });
  deliveries_.push_back({std::move(nodes), Question{0, nanoseconds(now), query}});
  next_fetch_ = std::min(next_fetch_, now + monitor::timeline_interval);
}

void StatusPoller::drain(Time now) {
  fetching_.clear();
  fetch_spans(members(), now);
  next_fetch_ = never;
}

void StatusPoller::on_part(const Connection& from, const Answer& part, Time now) {
  if (!protocol_.sight(from)) {
    return;
  }
  Draft& draft = drafts_[from];
  if (part.index == 0) {
    draft = {part, now};
  } else {
    draft.head.part.insert(draft.head.part.end(), part.part.begin(), part.part.end());
  }
  if (part.index != draft.parts++ || draft.head.part.size() > monitor::max_report) {
    drafts_.erase(from);
    fetching_.erase(from);
  } else if (part.last) {
    on_answer(from, std::move(drafts_.extract(from).mapped()), now);
  }
}

void StatusPoller::on_answer(const Connection& from, Draft draft, Time now) {
  Answer& head = draft.head;
  if (silent_.erase(from) != 0) {
    for (auto& [id, round] : rounds_) {
      round.expected += round.awaited.count(from);
    }
  }
  const auto fill = [&](monitor::NodeInfo& node_info) {
    node_info.report = std::move(head.part);
    if (head.asked != 0) {
      // The node read the question after it was asked, and its answer left before it arrived.
      node_info.offset = {static_cast<std::int64_t>(head.sent - nanoseconds(draft.arrived)),
                          static_cast<std::int64_t>(head.received - head.asked)};
    }
  };

  if (head.round == 0) {
    if (const auto due = fetching_.find(from);
        due != fetching_.end() && due->second == head.asked) {
      fetching_.erase(due);
    }
    monitor::NodeInfo node_info = *protocol_.sight(from);
    fill(node_info);
    if (recorder_ && !recorder_(node_info, now)) {
      recorder_ = {};
      fetching_.clear();
    }
  } else if (const auto found = rounds_.find(head.round); found != rounds_.end()) {
    Round& round = found->second;
    if (const auto place = round.awaited.extract(from)) {
      --round.expected;
      round.bytes += head.part.size();
      if (round.bytes <= largest_survey) {
        fill(round.survey.nodes[place.mapped()]);
      }
    }
  }
}

Time StatusPoller::Round::deadline() const {
  if (awaited.empty()) {
    return began;
  }
  return began + (expected > 0 ? answer_time : silent_answer_time);
}

void StatusPoller::tick(Time now) {
  for (auto entry = rounds_.begin(); entry != rounds_.end();) {
    if (now < entry->second.deadline()) {
      ++entry;
      continue;
    }
    const Round ended = std::move(entry->second);
    entry = rounds_.erase(entry);
    for (const auto& [connection, place] : ended.awaited) {
      silent_.insert(connection);
    }
    for (auto& [id, round] : rounds_) {
      count_expected(round);
    }
    ended.reply(ended.survey);
  }
  if (now >= next_fetch_) {
    next_fetch_ = never;
    forget_the_departed();
    if (std::vector<Connection> nodes = members(); !nodes.empty()) {
      fetch_spans(std::move(nodes), now);
    }
  }
}

Time StatusPoller::next_tick() const {
  Time next = next_fetch_;
  for (const auto& [id, round] : rounds_) {
    next = std::min(next, round.deadline());
  }
  return next;
}

std::vector<Answer> answer(const Question& question, Time received, const monitor::Report& report) {
  const monitor::Blob bytes = monitor::encode(report);
  std::vector<Answer> parts;
  for (std::span rest(bytes); !rest.empty();) {
    const auto part = rest.first(std::min(rest.size(), part_size));
    rest = rest.subspan(part.size());
    parts.push_back({question.round, question.asked, nanoseconds(received), 0,
                     static_cast<std::uint32_t>(parts.size()), rest.empty(),
                     monitor::Blob(part.begin(), part.end())});
  }
  parts.front().sent = clock_ns();
  return parts;
}

}  // namespace pushmesh::control
