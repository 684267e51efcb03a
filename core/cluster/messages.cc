// A message is a CBOR array of its code and its body, and a struct is an array of its fields. Extra
// fields at the end are ignored, which lets a later release add some.
#include "cluster/messages.h"

#include <algorithm>
#include <bit>
#include <tuple>
#include <type_traits>
#include <utility>

#include "base/text.h"
#include "cluster/cbor.h"

namespace pushmesh::control {
namespace {

using cbor::Major;
using cbor::Simple;

auto fields(NodeId& m) { return std::tie(m.role, m.rank); }
auto fields(Placement& m) {
  return std::tie(m.host, m.card, m.cards, m.megabits, m.local_rank, m.card_choices);
}
auto fields(Member& m) {
  return std::tie(m.id, m.incarnation, m.host, m.pid, m.addresses, m.arrival, m.vacant,
                  m.placement);
}
auto fields(Elasticity& m) { return std::tie(m.elastic, m.max_workers, m.max_servers); }
auto fields(Size& m) { return std::tie(m.workers, m.servers); }
auto fields(Departure& m) { return std::tie(m.id, m.loss, m.culprit); }
auto fields(Leave& m) { return std::tie(m.culprit); }
auto fields(Hello& m) { return std::tie(m.version); }
auto fields(Refusal& m) { return std::tie(m.code, m.reason); }
auto fields(Unassembled& m) { return std::tie(m.reason, m.missing); }
auto fields(Challenge& m) { return std::tie(m.nonce, m.scheduler_id); }
auto fields(Join& m) {
  return std::tie(m.nonce, m.member, m.team, m.teams, m.size, m.attempt, m.last_call, m.elasticity,
                  m.job_name);
}
auto fields(Roster& m) {
  return std::tie(m.job, m.epoch, m.workers, m.servers, m.members, m.spare_workers, m.spare_servers,
                  m.elastic, m.hosted);
}
auto fields(Farewell& m) { return std::tie(m.final); }
auto fields(EpochRecord& m) { return std::tie(m.epoch, m.senior, m.arrivals, m.ranks); }
auto fields(Resume& m) {
  return std::tie(m.join, m.roster, m.arrivals, m.present, m.lost, m.epoch, m.first_epoch);
}
auto fields(Resumed& m) { return std::tie(m.roster, m.epoch, m.arrivals); }
auto fields(Departures& m) { return std::tie(m.members); }
auto fields(Arrival& m) { return std::tie(m.member); }
auto fields(Loss& m) { return std::tie(m.text, m.culprit, m.witness); }
auto fields(Regroup& m) { return std::tie(m.epoch, m.min_workers, m.lost, m.loss); }
auto fields(Regrouping::Cause& m) { return std::tie(m.loss, m.ranks); }
auto fields(Regrouping& m) { return std::tie(m.epoch, m.causes); }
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
concept Map = requires { typename T::mapped_type; };
template <typename T>
concept Optional = requires(T& value) { value.has_value(); };

/// A set of ranks is a string of bytes, lowest bit first, and a further set bit marks its end.
void pack_bits(cbor::Writer& to, const std::vector<bool>& bits) {
  std::string bytes((bits.size() / 8) + 1, '\0');
  for (std::size_t index = 0; index <= bits.size(); ++index) {
    if (index == bits.size() || bits[index]) {
      bytes[index / 8] = static_cast<char>(bytes[index / 8] | (1 << (index % 8)));
    }
  }
  to.string(Major::bytes, bytes);
}

bool unpack_bits(cbor::Reader& from, std::vector<bool>& bits) {
  const std::string_view bytes = from.string(Major::bytes).value_or("");
  if (bytes.empty() || bytes.back() == '\0') {
    return false;
  }
  bits.resize((8 * (bytes.size() - 1)) + std::bit_width(static_cast<std::uint8_t>(bytes.back())) -
              1);
  for (std::size_t index = 0; index < bits.size(); ++index) {
    bits[index] = ((static_cast<std::uint8_t>(bytes[index / 8]) >> (index % 8)) & 1) != 0;
  }
  return true;
}

template <typename T>
void pack(cbor::Writer& to, const T& value) {
  if constexpr (Struct<T>) {
    // One list of fields serves both directions, and nothing is written through it here.
    std::apply(
        [&](const auto&... field) {
          to.head(Major::array, sizeof...(field));
          (pack(to, field), ...);
        },
        fields(const_cast<T&>(value)));
  } else if constexpr (std::is_same_v<T, std::string>) {
    to.string(Major::text, value);
  } else if constexpr (std::is_same_v<T, monitor::Blob>) {
    to.string(Major::bytes, {reinterpret_cast<const char*>(value.data()), value.size()});
  } else if constexpr (std::is_same_v<T, std::vector<bool>>) {
    pack_bits(to, value);
  } else if constexpr (List<T> || std::is_same_v<T, Digest>) {
    to.head(Major::array, value.size());
    for (const auto& item : value) {
      pack(to, item);
    }
  } else if constexpr (Map<T>) {
    to.head(Major::map, value.size());
    for (const auto& [key, item] : value) {
      pack(to, key);
      pack(to, item);
    }
  } else if constexpr (Optional<T>) {
    value ? pack(to, *value) : to.simple(Simple::null);
  } else if constexpr (std::is_same_v<T, bool>) {
    to.simple(value ? Simple::yes : Simple::no);
  } else if constexpr (std::is_enum_v<T>) {
    to.integer(static_cast<std::underlying_type_t<T>>(value));
  } else {
    to.integer(value);
  }
}

/// Returns false if what comes next is not a T.
template <typename T>
bool unpack(cbor::Reader& from, T& value);

template <typename... Fields>
bool unpack_fields(cbor::Reader& from, Fields&... field) {
  const auto count = from.length(Major::array);
  return count >= sizeof...(field) && (unpack(from, field) && ...) &&
         from.skip(*count - sizeof...(field));
}

template <typename T>
bool unpack_items(cbor::Reader& from, T& items) {
  const auto count = from.length(Map<T> ? Major::map : Major::array);
  bool good = count.has_value();
  for (std::uint64_t index = 0; good && index < *count; ++index) {
    if constexpr (Map<T>) {
      typename T::key_type key;
      good = unpack(from, key) && unpack(from, items[std::move(key)]);
    } else {
      good = unpack(from, items.emplace_back());
    }
  }
  return good;
}

template <typename T>
bool unpack(cbor::Reader& from, T& value) {
  if constexpr (Struct<T>) {
    return std::apply([&](auto&... field) { return unpack_fields(from, field...); }, fields(value));
  } else if constexpr (std::is_same_v<T, std::string>) {
    const auto text = from.string(Major::text);
    value = text.value_or("");
    return text.has_value();
  } else if constexpr (std::is_same_v<T, monitor::Blob>) {
    const auto bytes = from.string(Major::bytes);
    const std::string_view content = bytes.value_or("");
    value.assign(content.begin(), content.end());
    return bytes.has_value();
  } else if constexpr (std::is_same_v<T, Digest>) {
    return from.length(Major::array) == value.size() &&
           std::ranges::all_of(value, [&](std::uint8_t& byte) { return from.integer(byte); });
  } else if constexpr (std::is_same_v<T, std::vector<bool>>) {
    return unpack_bits(from, value);
  } else if constexpr (List<T> || Map<T>) {
    return unpack_items(from, value);
  } else if constexpr (Optional<T>) {
    return from.simple(Simple::null) || unpack(from, value.emplace());
  } else if constexpr (std::is_same_v<T, bool>) {
    value = from.simple(Simple::yes);
    return value || from.simple(Simple::no);
  } else if constexpr (std::is_enum_v<T>) {
    std::underlying_type_t<T> number{};
    const bool good = from.integer(number);
    value = static_cast<T>(number);
    return good;
  } else {
    return from.integer(value);
  }
}

bool within(std::int32_t value, std::int32_t least) { return value >= least && value <= max_nodes; }

bool valid(const Placement& placement) {
  return within(placement.cards, 1) && placement.megabits >= 0 && within(placement.local_rank, 0) &&
         within(placement.card_choices, 1);
}

bool valid_claims(const Join& join) {
  const NodeId id = join.member.id;
  return (id.role == Role::worker || id.role == Role::server) && within(id.rank, -1) &&
         within(join.teams, 1) && within(join.size.workers.value_or(0), 0) &&
         within(join.size.servers.value_or(0), 0) && within(join.elasticity.max_workers, 0) &&
         within(join.elasticity.max_servers, 0) &&
         (join.size.workers != 0 || join.elasticity.max_workers > 0) && !join.member.vacant &&
         valid(join.member.placement);
}

bool valid(const Join& join) { return valid_claims(join) && !join.member.newcomer(); }

bool valid_sizes(const Roster& roster) {
  return within(roster.workers, 1) && within(roster.servers, 0) && roster.spare_workers >= 0 &&
         roster.spare_workers <= roster.workers && roster.spare_servers >= 0 &&
         roster.spare_servers <= roster.servers;
}

bool valid_member(const Member& member, const Roster& roster) {
  return roster.has_rank(member.id) && valid(member.placement) &&
         member.placement.local_rank <
             (member.id.role == Role::worker ? roster.workers : roster.servers);
}

bool valid(const Roster& roster) {
  std::int32_t index = 0;
  return valid_sizes(roster) && std::ssize(roster.members) == roster.workers + roster.servers &&
         std::ranges::all_of(roster.members, [&](const Member& member) {
           return member.id == roster.id_at(index++) && valid_member(member, roster);
         });
}

bool valid_epoch(const EpochRecord& record, const Roster& roster) {
  return record.epoch == 0 ? record.ranks.empty()
                           : std::ssize(record.ranks) == roster.workers && record.senior >= 0 &&
                                 record.senior < roster.workers && record.ranks[record.senior];
}

bool valid(const Resume& resume) {
  const Roster& roster = resume.roster;
  return valid_claims(resume.join) && valid_sizes(roster) && roster.epoch != 0 &&
         valid_member(resume.join.member, roster) &&
         std::ssize(resume.present) == roster.workers + roster.servers &&
         resume.lost.size() == resume.present.size() && valid_epoch(resume.epoch, roster);
}

bool valid(const Resumed& resumed) {
  return valid(resumed.roster) && valid_epoch(resumed.epoch, resumed.roster);
}

bool valid(const Arrival& arrival) { return valid(arrival.member.placement); }

bool valid(NodeId id) { return id.role <= Role::scheduler && within(id.rank, -1); }

bool valid(const Loss& loss) {
  return loss.text.size() <= Loss::max_text && valid(loss.culprit) && valid(loss.witness);
}

bool valid(const Unassembled& news) { return valid(news.missing); }

bool valid(const Regroup& request) { return valid(request.loss); }

bool valid(const Regrouping& news) {
  return std::ranges::all_of(news.causes, [](const auto& cause) { return valid(cause.loss); });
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
std::optional<Message> unpack_body(cbor::Reader& from, std::size_t code) {
  if constexpr (index == std::variant_size_v<Message>) {
    return std::nullopt;
  } else {
    if (code != index) {
      return unpack_body<index + 1>(from, code);
    }
    std::variant_alternative_t<index, Message> body;
    if (!unpack(from, body) || !valid(std::as_const(body))) {
      return std::nullopt;
    }
    return body;
  }
}

}  // namespace

Loss Loss::of(const Status& status) {
  if (status.code() != Code::peer_lost) {
    return {};
  }
  return {std::string(clip(status.message(), max_text)), status.peer(), status.witness()};
}

EpochRecord EpochRecord::of(const EpochMembers& members, std::int32_t workers,
                            std::uint32_t arrivals) {
  EpochRecord record{members.epoch, members.senior, arrivals, std::vector<bool>(workers)};
  for (const std::int32_t rank : members.ranks) {
    record.ranks[rank] = true;
  }
  return record;
}

EpochMembers EpochRecord::members() const {
  EpochMembers members{.epoch = epoch, .senior = senior};
  for (std::int32_t rank = 0; rank < std::ssize(ranks); ++rank) {
    if (ranks[rank]) {
      members.ranks.push_back(rank);
    }
  }
  return members;
}

std::string encode(const Message& message) {
  cbor::Writer to;
  to.head(Major::array, 2);
  to.integer(message.index());
  std::visit([&](const auto& body) { pack(to, body); }, message);
  return to.take();
}

std::optional<Message> decode(std::string_view bytes) {
  cbor::Reader from(bytes);
  const std::uint64_t items = from.length(Major::array).value_or(0);
  std::size_t code = 0;
  if (items < 2 || !from.integer(code)) {
    return std::nullopt;
  }
  std::optional<Message> message = unpack_body(from, code);
  if (!from.skip(items - 2) || !from.at_end()) {
    return std::nullopt;
  }
  return message;
}

}  // namespace pushmesh::control
