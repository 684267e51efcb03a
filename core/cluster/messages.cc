// A message is a CBOR array of its code and its body, and a struct is an array of its fields. Extra
// fields at the end are ignored, which lets a later release add some.
#include "cluster/messages.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <tuple>
#include <type_traits>
#include <utility>

namespace pushmesh::control {

/// Whether `bytes` are one shallow CBOR item without floats, tags or indefinite lengths, in which
/// every length fits the bytes that follow. nlohmann-json recurses without a limit, for chunked
/// strings even where no callback could stop it, so it is given nothing else.
bool is_plain_cbor(std::string_view bytes);

namespace {

constexpr std::size_t max_depth = 8;

/// The major types of RFC 8949, section 3.1.
enum class Major : std::uint8_t { positive, negative, bytes, text, array, map, tag, simple };

struct Head {
  Major major;
  std::uint64_t argument;
};

std::optional<Head> take_head(std::string_view& bytes) {
  if (bytes.empty()) {
    return std::nullopt;
  }
  const auto first = static_cast<std::uint8_t>(bytes.front());
  bytes.remove_prefix(1);
  Head head{static_cast<Major>(first >> 5U), first & 31U};
  if (head.argument < 24) {
    return head;
  }
  const std::size_t width = std::size_t{1} << (head.argument - 24);
  if (head.major == Major::simple || width > sizeof head.argument || width > bytes.size()) {
    return std::nullopt;
  }
  head.argument = 0;
  for (const char byte : bytes.substr(0, width)) {
    head.argument = (head.argument << 8U) | static_cast<std::uint8_t>(byte);
  }
  bytes.remove_prefix(width);
  return head;
}

}  // namespace

bool is_plain_cbor(std::string_view bytes) {
  std::vector<std::uint64_t> items_left{1};
  while (!items_left.empty()) {
    if (items_left.back() == 0) {
      items_left.pop_back();
      continue;
    }
    --items_left.back();
    const auto head = take_head(bytes);
    if (!head || head->major == Major::tag) {
      return false;
    }
    const bool string = head->major == Major::bytes || head->major == Major::text;
    const bool container = head->major == Major::array || head->major == Major::map;
    if ((string || container) && (head->argument > bytes.size() || items_left.size() > max_depth)) {
      return false;
    }
    if (string) {
      bytes.remove_prefix(head->argument);
    } else if (container) {
      items_left.push_back(head->major == Major::map ? 2 * head->argument : head->argument);
    }
  }
  return bytes.empty();
}

namespace {

using nlohmann::json;

auto fields(NodeId& m) { return std::tie(m.role, m.rank); }
auto fields(Member& m) {
  return std::tie(m.id, m.incarnation, m.host, m.pid, m.addresses, m.arrival, m.vacant);
}
auto fields(Elasticity& m) { return std::tie(m.elastic, m.max_workers); }
auto fields(Size& m) { return std::tie(m.workers, m.servers); }
auto fields(Departure& m) { return std::tie(m.id, m.loss); }
auto fields(Hello& m) { return std::tie(m.version); }
auto fields(Refusal& m) { return std::tie(m.code, m.reason); }
auto fields(Challenge& m) { return std::tie(m.nonce, m.scheduler_id); }
auto fields(Join& m) {
  return std::tie(m.nonce, m.member, m.team, m.teams, m.size, m.attempt, m.last_call, m.elasticity,
                  m.job_name);
}
auto fields(Roster& m) {
  return std::tie(m.job, m.epoch, m.workers, m.servers, m.members, m.spare_ranks, m.elastic);
}
auto fields(Departures& m) { return std::tie(m.members); }
auto fields(Arrival& m) { return std::tie(m.member); }
auto fields(Regroup& m) { return std::tie(m.epoch, m.min_workers, m.lost); }
auto fields(EpochMembers& m) { return std::tie(m.epoch, m.ranks, m.senior); }
auto fields(monitor::Query& m) { return std::tie(m.watch_ms, m.reader, m.most_spans); }
auto fields(Inquiry& m) { return std::tie(m.query); }
auto fields(Question& m) { return std::tie(m.round, m.asked, m.query); }
auto fields(Answer& m) {
  return std::tie(m.round, m.asked, m.received, m.sent, m.index, m.last, m.part);
}
auto fields(Findings& m) { return std::tie(m.survey); }
template <typename T>
  requires std::is_empty_v<T>
auto fields(T& /*message*/) {
  return std::tie();
}

template <typename T>
concept Struct = requires(T& value) { fields(value); };
template <typename T>
concept List = requires(T& value) { value.emplace_back(); };
template <typename T>
concept Optional = requires(T& value) { value.has_value(); };

template <typename T>
json pack(T& value) {
  if constexpr (Struct<T>) {
    return std::apply([](auto&... field) { return json::array_t{pack(field)...}; }, fields(value));
  } else if constexpr (std::is_same_v<T, monitor::Blob>) {
    return json::binary(std::move(value));
  } else if constexpr (List<T>) {
    json list = json::array();
    for (auto& item : value) {
      list.push_back(pack(item));
    }
    return list;
  } else if constexpr (Optional<T>) {
    return value ? json(*value) : json();
  } else {
    return value;
  }
}

/// Returns false, or throws, if `from` is not a T. The library would narrow numbers silently.
template <typename T>
bool unpack(const json& from, T& value) {
  if constexpr (Struct<T>) {
    std::size_t index = 0;
    return std::apply([&](auto&... field) { return (unpack(from.at(index++), field) && ...); },
                      fields(value));
  } else if constexpr (std::is_same_v<T, monitor::Blob>) {
    value = from.get_binary();
    return true;
  } else if constexpr (List<T>) {
    return from.is_array() && std::all_of(from.begin(), from.end(), [&](const json& item) {
             return unpack(item, value.emplace_back());
           });
  } else if constexpr (Optional<T>) {
    return from.is_null() || unpack(from, value.emplace());
  } else {
    from.get_to(value);
    return json(value) == from;
  }
}

bool within(std::int32_t value, std::int32_t least) { return value >= least && value <= max_nodes; }

bool valid(const Join& join) {
  const NodeId id = join.member.id;
  return (id.role == Role::worker || id.role == Role::server) && within(id.rank, -1) &&
         within(join.teams, 1) && within(join.size.workers.value_or(1), 1) &&
         within(join.size.servers.value_or(0), 0) && within(join.elasticity.max_workers, 0) &&
         !join.member.newcomer() && !join.member.vacant;
}

bool valid(const Roster& roster) {
  if (!within(roster.workers, 1) || !within(roster.servers, 0) || roster.spare_ranks < 0 ||
      roster.spare_ranks >= roster.workers ||
      std::ssize(roster.members) != roster.workers + roster.servers) {
    return false;
  }
  std::int32_t index = 0;
  return std::ranges::all_of(roster.members, [&](const Member& member) {
    const std::int32_t place = index++;
    return member.id == (place < roster.workers ? NodeId{Role::worker, place}
                                                : NodeId{Role::server, place - roster.workers});
  });
}

bool valid(const EpochMembers& epoch_members) {
  return std::ranges::adjacent_find(epoch_members.ranks, std::greater_equal{}) ==
             epoch_members.ranks.end() &&
         std::ranges::count(epoch_members.ranks, epoch_members.senior) == 1 &&
         epoch_members.ranks.front() >= 0;
}

bool valid(const Refusal& refusal) {
  return refusal.code != Code::ok && refusal.code <= Code::internal;
}

bool valid(const auto& /*message*/) { return true; }

template <std::size_t index = 0>
std::optional<Message> unpack_message(const json& envelope) {
  if constexpr (index == std::variant_size_v<Message>) {
    return std::nullopt;
  } else {
    if (envelope.at(0) != index) {
      return unpack_message<index + 1>(envelope);
    }
    std::variant_alternative_t<index, Message> body;
    if (!unpack(envelope.at(1), body) || !valid(std::as_const(body))) {
      return std::nullopt;
    }
    return body;
  }
}

}  // namespace

std::string encode(const Message& message) {
  std::string bytes;
  json::to_cbor(
      json::array({message.index(), std::visit([](auto body) { return pack(body); }, message)}),
      bytes);
  return bytes;
}

std::optional<Message> decode(std::string_view bytes) {
  if (!is_plain_cbor(bytes)) {
    return std::nullopt;
  }
  try {
    return unpack_message(json::from_cbor(bytes.begin(), bytes.end()));
  } catch (const json::exception&) {
    return std::nullopt;
  }
}

}  // namespace pushmesh::control
