// A struct is its fields in order, a list is its length and its items, and a number is a varint.
#include "monitor/report.h"

#include <tuple>
#include <type_traits>

#include "wire/codec.h"

namespace pushmesh::monitor {
namespace {

template <typename T, typename Wanted>
concept Is = std::is_same_v<std::remove_const_t<T>, Wanted>;

auto parts(Is<NodeId> auto& m) { return std::tie(m.role, m.rank); }
auto parts(Is<Tally> auto& m) { return std::tie(m.verb, m.ended, m.failed); }
auto parts(Is<Traffic> auto& m) {
  return std::tie(m.peer, m.transport, m.state, m.fate, m.sent, m.received);
}
auto parts(Is<Timing> auto& m) {
  return std::tie(m.peer, m.exchanges, m.stages, m.meetings, m.late);
}
auto parts(Is<Wait> auto& m) { return std::tie(m.verb, m.name, m.age, m.reason, m.nodes, m.stage); }
auto parts(Is<Span> auto& m) { return std::tie(m.verb, m.name, m.code, m.server, m.stamps); }
auto parts(Is<Report> auto& m) {
  return std::tie(m.tallies, m.links, m.timings, m.pending, m.waits, m.spans_dropped, m.spans);
}
auto parts(Is<Offset> auto& m) { return std::tie(m.least, m.most); }
auto parts(Is<NodeInfo> auto& m) {
  return std::tie(m.team, m.id, m.incarnation, m.host, m.pid, m.offset, m.report);
}
auto parts(Is<TeamFacts> auto& m) {
  return std::tie(m.name, m.assembled, m.workers, m.servers, m.missing);
}
auto parts(Is<Survey> auto& m) { return std::tie(m.metrics, m.time, m.teams, m.nodes); }

constexpr Role last_of(Role /*any*/) { return Role::server; }
constexpr Code last_of(Code /*any*/) { return Code::internal; }
constexpr Stage last_of(Stage /*any*/) { return Stage::compute; }
constexpr Traffic::State last_of(Traffic::State /*any*/) { return Traffic::State::lost; }

/// Takes a Writer's place, to find how much room it will need.
struct Ruler {
  void varint(std::uint64_t /*value*/) { size += max_varint_size; }
  void signed_varint(std::int64_t /*value*/) { size += max_varint_size; }
  void sized(Bytes bytes) { size += max_varint_size + bytes.size(); }

  std::size_t size = 0;
};

template <typename T>
void put(auto& out, const T& value) {
  if constexpr (std::is_signed_v<T>) {
    out.signed_varint(value);
  } else if constexpr (std::is_scalar_v<T>) {
    out.varint(static_cast<std::uint64_t>(value));
  } else if constexpr (Is<T, std::string> || Is<T, Blob>) {
    out.sized(std::as_bytes(std::span(value)));
  } else if constexpr (requires { value.has_value(); }) {
    put(out, value.has_value());
    put(out, value.value_or(typename T::value_type{}));
  } else if constexpr (requires { value.begin(); }) {
    out.varint(value.size());
    for (const auto& item : value) {
      put(out, item);
    }
  } else {
    std::apply([&](const auto&... part) { (put(out, part), ...); }, parts(value));
  }
}

template <typename T>
void take(Reader& in, T& value) {
  if constexpr (Is<T, std::int32_t>) {  // A rank, or a number of nodes.
    const std::int64_t number = in.signed_varint();
    if (number < -1 || number > max_nodes) {
      fail_malformed("a rank is out of range");
    }
    value = static_cast<T>(number);
  } else if constexpr (std::is_signed_v<T>) {
    value = in.signed_varint();
  } else if constexpr (std::is_enum_v<T>) {
    value = static_cast<T>(in.varint(static_cast<std::uint64_t>(last_of(value))));
  } else if constexpr (std::is_scalar_v<T>) {
    value = static_cast<T>(in.varint());
  } else if constexpr (Is<T, std::string> || Is<T, Blob>) {
    const std::string_view text = in.text();
    value.assign(text.begin(), text.end());
  } else if constexpr (requires { value.has_value(); }) {
    const bool present = in.varint() != 0;
    take(in, value.emplace());
    value = present ? value : std::nullopt;
  } else if constexpr (requires { value.emplace_back(); }) {
    for (std::uint64_t count = in.varint(); count > 0; --count) {
      take(in, value.emplace_back());
    }
  } else if constexpr (requires { value.begin(); }) {
    for (auto& item : std::span(value).first(in.varint(value.size()))) {
      take(in, item);
    }
  } else {
    std::apply([&](auto&... part) { (take(in, part), ...); }, parts(value));
  }
}

Blob to_blob(const auto& value) {
  Ruler ruler;
  put(ruler, value);
  Blob bytes(ruler.size);
  Writer out(std::as_writable_bytes(std::span(bytes)));
  put(out, value);
  bytes.resize(out.size());
  return bytes;
}

/// What follows the value is ignored, which lets a later release add fields.
template <typename T>
std::optional<T> from_blob(const Blob& bytes) {
  try {
    Reader in(std::as_bytes(std::span(bytes)));
    T value;
    take(in, value);
    return value;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

Blob encode(const Report& report) { return to_blob(report); }
Blob encode(const Survey& survey) { return to_blob(survey); }
std::optional<Report> decode_report(const Blob& bytes) { return from_blob<Report>(bytes); }
std::optional<Survey> decode_survey(const Blob& bytes) { return from_blob<Survey>(bytes); }

std::string title(std::string_view verb, std::string_view name) {
  return name.empty() ? std::string(verb) : fmt::format("{} \"{}\"", verb, name);
}

std::string_view code_name(Code code) {
  static constexpr auto names = std::to_array<std::string_view>(
      {"ok", "invalid_argument", "timeout", "peer_lost", "mismatch", "remote_error", "closed",
       "cancelled", "finished", "out_of_memory", "unavailable", "internal"});
  static_assert(names.size() == static_cast<std::size_t>(Code::internal) + 1);
  return names.at(static_cast<std::size_t>(code));
}

}  // namespace pushmesh::monitor
