#include "monitor/timeline.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <numeric>

#include "monitor/overview.h"

namespace pushmesh::monitor {

Clocks::Clock Clocks::identify(std::optional<Clock> before, Offset sample, Nanoseconds now) {
  if (before && refine(*before, sample, now)) {
    return *before;
  }
  for (Clock clock = 0; clock < estimates_.size(); ++clock) {
    if (refine(clock, sample, now)) {
      return clock;
    }
  }
  constexpr std::size_t most_clocks = 1 << 16;
  if (estimates_.size() == most_clocks) {
    estimates_.pop_back();
  }
  estimates_.push_back({sample, now});
  return estimates_.size() - 1;
}

/// Returns false if `sample` cannot be of that clock.
bool Clocks::refine(Clock clock, Offset sample, Nanoseconds now) {
  Estimate& estimate = estimates_[clock];
  // Two quartz clocks drift apart by up to about 100 parts in a million.
  const auto drift =
      static_cast<std::int64_t>(clock == 0 ? 0 : excess(now, estimate.time) / 10'000);
  const Offset both{std::max(estimate.bounds.least - drift, sample.least),
                    std::min(estimate.bounds.most + drift, sample.most)};
  if (both.least > both.most) {
    return false;
  }
  estimate = {both, now};
  return true;
}

std::int64_t Clocks::offset(Clock clock) const {
  return std::midpoint(estimates_[clock].bounds.least, estimates_[clock].bounds.most);
}

namespace {

constexpr std::string_view opening =
    R"({"displayTimeUnit":"ns","traceEvents":[)"
    "\n"
    R"({"ph":"M","name":"process_name","pid":0,"args":{"name":"pushmesh"}})";
constexpr std::string_view closing = "\n]}\n";

constexpr std::uint64_t largest_file = std::uint64_t{1} << 30;
constexpr std::size_t most_lanes = 1024;

/// Times and offsets come from other processes, and sums of a few must not overflow.
constexpr std::int64_t longest_time = std::int64_t{1} << 60;

std::int64_t tame(Nanoseconds time) {
  return static_cast<std::int64_t>(std::min<Nanoseconds>(time, longest_time));
}

// A busy job has a hundred thousand slices a second, so these do without format strings.

void append_number(std::string& text, std::uint64_t number) {
  std::array<char, 20> digits{};
  text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
}

void append_microseconds(std::string& text, std::int64_t time) {
  const auto whole = static_cast<std::uint64_t>(std::max<std::int64_t>(time, 0));
  append_number(text, whole / 1000);
  append_number(text, 1000 + (whole % 1000));
  text[text.size() - 4] = '.';
}

void close_with_flow(std::string& text, std::string_view direction, std::uint64_t flow) {
  text.append(direction).append(R"(:true,"bind_id":)");
  append_number(text, flow);
  text += '}';
}

bool write_at(int fd, std::string_view bytes, std::uint64_t offset) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(fd, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0 && errno != EINTR) {
      return false;
    }
    const auto count = static_cast<std::size_t>(std::max<ssize_t>(written, 0));
    bytes.remove_prefix(count);
    offset += count;
  }
  return true;
}

}  // namespace

Timeline::Timeline(std::string path) : path_(std::move(path)), text_(opening) {
  const std::string action = fmt::format("cannot write the timeline \"{}\"", path_);
  // Without O_NONBLOCK, a FIFO would block here instead of being refused.
  file_ = Descriptor(
      open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NONBLOCK, 0666), action);
  flush();
}

void Timeline::add(const NodeInfo& node, Nanoseconds now) {
  const std::optional<Report> report = decode_report(node.report);
  if (!report || node.id.rank < 0) {
    return;
  }
  Process& own = process(node.team, node.id);
  if (std::exchange(own.incarnation, node.incarnation) != node.incarnation) {
    own.clock.reset();
    text_ += fmt::format(
        ",\n"
        R"({{"ph":"M","name":"process_name","pid":{},"args":{{"name":{}}}}})",
        own.id,
        json_string(fmt::format("{}{} ({}, pid {})", to_string(node.id),
                                node.team.empty() ? "" : title(" of team", node.team), node.host,
                                node.pid)));
  }
  if (node.offset) {
    own.clock = clocks_.identify(own.clock,
                                 {std::clamp(node.offset->least, -longest_time, longest_time),
                                  std::clamp(node.offset->most, -longest_time, longest_time)},
                                 now);
  }
  if (report->spans_dropped > 0) {
    text_ += fmt::format(
        ",\n"
        R"({{"ph":"i","s":"p","name":"spans dropped","pid":{},"ts":{},"args":{{"count":{}}}}})",
        own.id, now / 1000, report->spans_dropped);
  }
  for (const Span& span : own.clock ? std::span(report->spans) : std::span<const Span>()) {
    if (span.server < 0) {
      add_operation(own, span);
    } else {
      add_exchange(node, own, span);
    }
  }
  flush();
}

Timeline::Process& Timeline::process(const std::string& team, NodeId id) {
  Process& found = processes_[{team, id}];
  if (found.id == 0) {
    found.id = ++ids_;
  }
  return found;
}

Timeline::Track Timeline::track(Process& process, NodeId peer, std::int64_t begin,
                                std::int64_t end) {
  std::vector<Row>& rows = process.rows[peer];
  auto row = std::ranges::find_if(rows, [&](Row each) { return each.busy_until <= begin; });
  if (row == rows.end() && rows.size() == most_lanes) {
    row = std::ranges::min_element(rows, {}, &Row::busy_until);
  } else if (row == rows.end()) {
    row = rows.insert(row, {.id = ++ids_});
    text_ += fmt::format(
        ",\n"
        R"({{"ph":"M","name":"thread_name","pid":{},"tid":{},"args":{{"name":"{}"}}}})",
        process.id, row->id, peer == NodeId{} ? "operations" : "with " + to_string(peer));
  }
  row->busy_until = end;
  return {process.id, row->id};
}

void Timeline::add_operation(Process& node, const Span& span) {
  const std::int64_t offset = clocks_.offset(*node.clock);
  const std::int64_t begin = tame(span.stamps.front()) - offset;
  const std::int64_t end = tame(span.stamps.back()) - offset;
  open_slice(track(node, {}, begin, end), json_string(title(span.verb, span.name)), begin, end);
  if (span.code != Code::ok) {
    text_ += fmt::format(R"(,"args":{{"error":"{}"}})", code_name(span.code));
  }
  text_ += '}';
}

void Timeline::add_exchange(const NodeInfo& node_info, Process& worker, const Span& span) {
  const NodeId server_id{Role::server, span.server};
  Process& server = process(node_info.team, server_id);
  std::array<std::int64_t, 8> t{};
  std::ranges::transform(span.stamps, t.begin(), tame);
  for (const int point : {0, 1, 6, 7}) {
    t.at(point) -= clocks_.offset(*worker.clock);
  }
  // A request cannot arrive before it starts, nor a reply before it is sent. Those bounds are far
  // tighter than the scheduler's.
  const std::int64_t least = t[5] - t[6];
  const std::int64_t most = std::max(t[2] - t[0], least);
  const std::int64_t offset =
      server.clock ? std::clamp(clocks_.offset(*server.clock), least, most) : (least + most) / 2;
  for (const int point : {2, 3, 4, 5}) {
    t.at(point) -= offset;
  }

  const Track here = track(worker, server_id, t[0], t[7]);
  const Track there = track(server, node_info.id, t[2], t[5]);
  open_slice(here, R"("send")", t[0], t[1]);
  close_with_flow(text_, R"(,"flow_out")", ++flows_);
  open_slice(there, R"("queue")", t[2], t[3]);
  close_with_flow(text_, R"(,"flow_in")", flows_);
  open_slice(there, R"("process")", t[3], t[4]);
  text_ += '}';
  open_slice(there, R"("reply")", t[4], t[5]);
  close_with_flow(text_, R"(,"flow_out")", ++flows_);
  open_slice(here, R"("receive")", t[6], t[7]);
  close_with_flow(text_, R"(,"flow_in")", flows_);
}

/// `name` is JSON. The caller adds the closing brace.
void Timeline::open_slice(Track track, std::string_view name, std::int64_t begin,
                          std::int64_t end) {
  text_.append(",\n{\"ph\":\"X\",\"name\":").append(name).append(R"(,"pid":)");
  append_number(text_, track.process);
  text_ += R"(,"tid":)";
  append_number(text_, track.row);
  text_ += R"(,"ts":)";
  append_microseconds(text_, begin);
  // A nanosecond short, or a reader's rounding could make it overlap the next.
  text_ += R"(,"dur":)";
  append_microseconds(text_, end - begin - 1);
}

void Timeline::flush() {
  const std::uint64_t size = size_ + text_.size();
  if (size > largest_file) {
    fail(Code::unavailable, "the timeline \"{}\" ends here, at its limit of 1 GiB", path_);
  }
  if (size != size_ && !write_at(file_.get(), text_.append(closing), size_)) {
    const int error = errno;
    // On a full disk, what has been written so far is still worth opening.
    if (ftruncate(file_.get(), static_cast<off_t>(size_)) == 0) {
      write_at(file_.get(), closing, size_);
    }
    fail_system(fmt::format("cannot write the timeline \"{}\"", path_), error);
  }
  size_ = size;
  text_.clear();
}

}  // namespace pushmesh::monitor
