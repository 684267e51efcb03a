#include "bench/store.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <span>

#include "bench/bench_worker.h"
#include "bench/payload.h"
#include "bench/sizes.h"
#include "bench/summary.h"

namespace pushmesh::cli {
namespace {

using Table = std::unique_ptr<pushmesh_table, Releaser<pushmesh_table_release>>;

constexpr std::uint64_t most_store_rounds = 1'000'000;

enum class Access : std::uint8_t { pull, push, push_pull };
constexpr std::array access_names = {"pull", "push", "push_pull"};

/// Keys are scattered over all 64 bits.
std::uint64_t key_of(std::uint64_t row) { return row * 0x9e3779b97f4a7c15; }

/// What a row is filled with. It tells rows and columns apart, and sums with it are exact.
float first_value(std::uint64_t row, std::int64_t column) {
  return static_cast<float>((row + 7 * static_cast<std::uint64_t>(column)) % 1021);
}

/// One table, which all workers fill and then use at once.
class StoreMeasurement {
 public:
  StoreMeasurement(BenchWorker& worker, const StoreOptions& options, std::uint64_t rows,
                   std::size_t number)
      : worker_(worker),
        options_(options),
        update_(static_cast<std::int32_t>(std::ranges::find(update_names, options.update) -
                                          update_names.begin())),
        rows_(rows),
        random_(static_cast<std::uint64_t>(worker.rank())),
        shape_{0, options.width},
        values_(worker.node(), options.batch * options.width * sizeof(float), options.bench.alloc),
        output_(worker.node(), values_.bytes().size(), options.bench.alloc) {
    pushmesh_table_options declaration{.size = sizeof declaration};
    call(pushmesh_table_defaults, update_, &declaration);
    declaration.width = static_cast<std::uint64_t>(options.width);
    declaration.flags = update_ >= PUSHMESH_UPDATE_SGD ? PUSHMESH_TABLE_MAXIMIZE : 0;
    declaration.learning_rate = 1;
    declaration.copies = options.copies;
    pushmesh_table* table = nullptr;
    call(pushmesh_worker_open_table, worker.handle(), fmt::format("bench {}", number).c_str(),
         &declaration, &table, nullptr, nullptr);
    table_.reset(table);
  }

  void run() {
    fill();
    std::ranges::fill(floats(values_), 1.0F);
    std::array<std::pair<std::uint64_t, Summary>, access_names.size()> results;
    for (const Access access : {Access::pull, Access::push, Access::push_pull}) {
      const std::uint64_t rounds =
          calibrate(options_.bench, most_store_rounds,
                    [&](std::uint64_t count) { return pass(access, count); });
      pass(access, rounds);
      worker_.take_largest(times_);
      results.at(static_cast<std::size_t>(access)) = {rounds, summarize(times_)};
    }
    const std::uint64_t bytes = check_table();
    for (std::size_t access = 0; access < results.size(); ++access) {
      report(access_names.at(access), results.at(access).first, results.at(access).second, bytes);
    }
  }

 private:
  static std::span<float> floats(Payload& payload) {
    return {reinterpret_cast<float*>(payload.bytes().data()),
            payload.bytes().size() / sizeof(float)};
  }

  /// Makes a batch of the `count` rows that `next()` gives.
  void choose(std::uint64_t count, const auto& next) {
    chosen_.resize(count);
    keys_.resize(count);
    std::ranges::generate(chosen_, next);
    std::ranges::transform(chosen_, keys_.begin(), key_of);
    shape_[0] = std::ssize(keys_);
    key_tensor_ = vector_of({PUSHMESH_DTYPE_UINT, 64, 1}, keys_.data(), shape_.data());
    value_tensor_ = vector_of({PUSHMESH_DTYPE_FLOAT, 32, 1}, floats(values_).data(), shape_.data());
    value_tensor_.ndim = 2;
    output_tensor_ = value_tensor_;
    output_tensor_.data = floats(output_).data();
  }

  /// Calls `use()` for the batches from `first` on, of which it takes every `step`-th.
  void for_batches(std::uint64_t first, std::uint64_t step, const auto& use) {
    const auto batch = static_cast<std::uint64_t>(options_.batch);
    for (std::uint64_t start = first * batch; start < rows_; start += step * batch) {
      std::uint64_t row = start;
      choose(std::min(batch, rows_ - start), [&] { return row++; });
      use();
    }
  }

  void fill() {
    for_batches(worker_.rank(), worker_.workers(), [&] {
      float* value = floats(values_).data();
      for (const std::uint64_t row : chosen_) {
        for (std::int64_t column = 0; column < options_.width; ++column) {
          *value++ = first_value(row, column);
        }
      }
      call(pushmesh_table_assign, table_.get(), &key_tensor_, &value_tensor_, nullptr, nullptr);
    });
  }

  double pass(Access access, std::uint64_t rounds) {
    std::uniform_int_distribution<std::uint64_t> any_row(0, rows_ - 1);
    times_.resize(rounds);
    worker_.agree_on(rounds);
    const std::int64_t start = now_ns();
    for (std::int64_t& time : times_) {
      choose(options_.batch, [&] { return any_row(random_); });
      const std::int64_t before = now_ns();
      if (access == Access::pull) {
        call(pushmesh_table_pull, table_.get(), &key_tensor_, &output_tensor_, nullptr, nullptr);
      } else if (access == Access::push) {
        call(pushmesh_table_push, table_.get(), &key_tensor_, &value_tensor_, nullptr, nullptr);
      } else {
        call(pushmesh_table_push_pull, table_.get(), &key_tensor_, &value_tensor_, &key_tensor_,
             &output_tensor_, nullptr, nullptr);
      }
      time = now_ns() - before;
    }
    const double seconds = worker_.seconds_since(start);
    if (access == Access::pull) {
      check_gain(gain_of_output(), 0);
    } else {
      pushes_ += rounds * static_cast<std::uint64_t>(worker_.workers());
    }
    return seconds;
  }

  /// How far the pulled elements are above their first values, in all.
  double gain_of_output() {
    double gain = 0;
    const float* value = floats(output_).data();
    for (const std::uint64_t row : chosen_) {
      for (std::int64_t column = 0; column < options_.width; ++column) {
        gain += std::abs(*value++ - first_value(row, column));
      }
    }
    return gain;
  }

  static void check_gain(double actual, double expected) {
    if (actual != expected) {
      throw Failure(fmt::format("wrong rows: their elements have moved by {} in all, not by {}",
                                actual, expected));
    }
  }

  /// Returns the bytes that the table takes.
  std::uint64_t check_table() {
    const Op query = make<Op>(pushmesh_table_query, table_.get(), nullptr);
    call(pushmesh_op_wait, query.get(), no_limit);
    const pushmesh_table_stats& stats = *pushmesh_op_table_stats(query.get());
    if (stats.rows != rows_ || stats.step != pushes_) {
      throw Failure(fmt::format("the table has {} rows after {} steps, not {} after {}", stats.rows,
                                stats.step, rows_, pushes_));
    }
    // Under these rules each pushed row adds 1, which a float counts exactly up to 2^24.
    const double added = static_cast<double>(pushes_) * static_cast<double>(options_.batch);
    if (update_ <= PUSHMESH_UPDATE_SGD && added / static_cast<double>(rows_) < 0x1p23) {
      double gain = 0;
      for_batches(0, 1, [&] {
        call(pushmesh_table_pull, table_.get(), &key_tensor_, &output_tensor_, nullptr, nullptr);
        gain += gain_of_output();
      });
      check_gain(gain, added * static_cast<double>(options_.width));
    }
    return stats.bytes;
  }

  void report(const char* access, std::uint64_t rounds, const Summary& time, std::uint64_t bytes) {
    const double per_row = time.p50 * 1e3 / static_cast<double>(options_.batch);
    const double overhead = static_cast<double>(bytes) / static_cast<double>(rows_) /
                            static_cast<double>(options_.width * sizeof(float));
    worker_.report(
        fmt::format(
            R"({{"benchmark":"store","operation":"{}","rows":{},"width":{},"batch":{},)"
            R"("update":"{}","copies":{},{},"iterations":{},{},"ns_per_row":{:.3f},"bytes":{},)"
            R"("memory_ratio":{:.4f}}})"
            "\n",
            access, rows_, options_.width, options_.batch, options_.update, options_.copies,
            worker_.json_members(), rounds, json_members(time), per_row, bytes, overhead),
        fmt::format("store: {}, width {}, batch {}, update {}, copies {}\n\n"
                    "The slowest worker's time for a batch of random rows, in microseconds\n"
                    "{:>11} {:>10} {:>10} {} {:>8} {:>8}\n",
                    worker_.description(), options_.width, options_.batch, options_.update,
                    options_.copies, "rows", "operation", "iterations", summary_heading(), "ns/row",
                    "memory"),
        fmt::format("{:>11} {:>10} {:>10} {} {:>8.1f} {:>7.2f}x\n", rows_, access, rounds,
                    summary_cells(time), per_row, overhead));
  }

  BenchWorker& worker_;
  const StoreOptions& options_;
  std::int32_t update_;
  std::uint64_t rows_;
  std::mt19937_64 random_;
  Table table_;
  std::uint64_t pushes_ = 0;  ///< Of all workers.
  std::vector<std::int64_t> times_;

  std::vector<std::uint64_t> chosen_;
  std::vector<std::uint64_t> keys_;
  std::array<std::int64_t, 2> shape_;
  Payload values_;
  Payload output_;
  pushmesh_tensor key_tensor_{};
  pushmesh_tensor value_tensor_{};
  pushmesh_tensor output_tensor_{};
};

}  // namespace

int bench_store(const StoreOptions& options) {
  const std::vector<std::uint64_t> counts = parse_sizes("--rows", options.rows);
  if (std::ranges::min(counts) == 0 || options.bench.node.find_count("servers") == 0) {
    throw Failure("store needs at least one row and one server", usage_status);
  }
  const double row_bytes = static_cast<double>(options.width) * sizeof(float);
  if (!options.bench.joins()) {
    require_memory(std::accumulate(counts.begin(), counts.end(), 0.0) * row_bytes *
                   static_cast<double>(options.copies));
  }
  const auto measure = [&](BenchWorker& worker) {
    for (std::size_t number = 0; number < counts.size(); ++number) {
      StoreMeasurement(worker, options, counts[number], number).run();
    }
  };
  return run_workers(options.bench, 3 * static_cast<double>(options.batch) * row_bytes, measure, 1,
                     static_cast<int>(options.copies));
}

}  // namespace pushmesh::cli
