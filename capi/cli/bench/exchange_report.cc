#include "bench/exchange_report.h"

namespace pushmesh::cli {
namespace {

const char* name_of(Serving serving) {
  constexpr std::array names = {"prepared", "echo", "registered"};
  return names.at(static_cast<std::size_t>(serving));
}

std::string stage_row(const ExchangeResult& result, const char* label, double Summary::* figure) {
  std::string row =
      fmt::format("{:>11} {:>11} {:>4}", result.workload.push, result.workload.pull, label);
  for (const Summary& stage : result.stages) {
    row += fmt::format(" {:>9.2f}", stage.*figure);
  }
  return row + '\n';
}

}  // namespace

std::array<std::int64_t, stage_names.size()> stage_times(std::uint64_t start,
                                                         const pushmesh_reply& reply,
                                                         std::uint64_t end) {
  const auto& at = reply.trace;
  const auto span = [](std::uint64_t from, std::uint64_t to) {
    return static_cast<std::int64_t>(to - from);
  };
  return {span(start, at[0]), span(at[0], at[1]),
          span(at[2], at[3]), span(at[3], at[4]),
          span(at[4], at[5]), span(at[6], at[7]),
          span(at[7], end),   span(at[1], at[6]) - span(at[2], at[5])};
}

std::string json_line(const ExchangeResult& result) {
  std::string stages;
  for (std::size_t i = 0; i < stage_names.size(); ++i) {
    stages += fmt::format(R"({}"{}":{{{}}})", i == 0 ? "" : ",", stage_names[i],
                          json_members(result.stages[i]));
  }
  const Workload& workload = result.workload;
  return fmt::format(R"({{"benchmark":"exchange","push":{},"pull":{},"workers":{},"servers":{},)"
                     R"("transport":"{}","alloc":{},"memory":"{}","serving":"{}","prepared":{},)"
                     R"("iterations":{},{},"bytes_per_second":{:.0f},"stages":{{{}}}}})"
                     "\n",
                     workload.push, workload.pull, result.workers, result.servers, result.transport,
                     workload.alloc != 0, result.memory, name_of(workload.serving),
                     workload.prepared != 0, result.rounds, json_members(result.round_trip),
                     result.bytes_per_second, stages);
}

std::string table_heading(const ExchangeResult& result) {
  return fmt::format(
      "exchange: workers {}, servers {}, transport {}, memory {}, serving {}, calls {}\n\n"
      "Round trips, in microseconds\n"
      "{:>11} {:>11} {:>10} {} {:>9}\n",
      result.workers, result.servers, result.transport, result.memory,
      name_of(result.workload.serving), result.workload.prepared != 0 ? "prepared" : "ordinary",
      "push B", "pull B", "iterations", summary_heading(), "GB/s");
}

std::string table_row(const ExchangeResult& result) {
  return fmt::format("{:>11} {:>11} {:>10} {} {:>9.3f}\n", result.workload.push,
                     result.workload.pull, result.rounds, summary_cells(result.round_trip),
                     result.bytes_per_second / 1e9);
}

std::string stage_table(std::span<const ExchangeResult> results) {
  std::string table =
      fmt::format("\nStages, in microseconds, from a separate traced pass\n{:>11} {:>11}     ",
                  "push B", "pull B");
  for (const char* name : stage_names) {
    table += fmt::format(" {:>9}", name);
  }
  table += '\n';
  for (const ExchangeResult& result : results) {
    table += stage_row(result, "p50", &Summary::p50) + stage_row(result, "p99", &Summary::p99);
  }
  return table;
}

}  // namespace pushmesh::cli
