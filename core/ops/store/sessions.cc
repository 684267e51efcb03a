// A worker leads the servers through saving, restoring or dropping; messages.h has the rounds.
#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "ops/store/client.h"
#include "ops/store/folder.h"
#include "ops/store/keys.h"

namespace pushmesh::store {
namespace {

std::uint64_t random_token() {
  const Digest random = random_digest();
  return Reader(std::as_bytes(std::span(random))).fixed<std::uint64_t>();
}

/// Begins at part 0 and then at the others, takes its own rounds, and releases them all.
class Session : public TableOp {
 public:
  TableOp& start(const Submission& submission) { return TableOp::start(submission, name_); }

  /// A large snapshot takes its time.
  [[nodiscard]] bool logs_stall() const final { return false; }

 protected:
  Session(Client& client, const char* verb, Kind kind, std::string_view name)
      : TableOp(client, verb), kind_(kind), name_(name) {}

  /// Asks for the round after the one of the kind `last`, or for nothing if that was the last.
  virtual void go_on_from(Kind last) = 0;
  virtual void on_result(Kind /*round*/, std::int32_t /*part*/, Reader /*answer*/) {}

  void ask_all(const Head& head, Bytes payload = {}) { ask_first(client().parts(), head, payload); }
  void ask_first(std::int32_t parts, const Head& head, Bytes payload) {
    ask(0, parts, head, payload);
    round_ = head.kind;
  }
  /// Fails, and has the servers give up a table whose steps they count differently.
  void give_up(const StepCount& torn) {
    const Status loss = torn_step(torn.table);
    note_failure(loss);
    invalidate(hash_of(torn.table), torn.lineage, loss);
    round_ = Kind::invalidate;
  }

 private:
  void next_round() final {
    if (round_ == Kind::release) {
      return;
    }
    if (!failed() && begun_ < client().parts()) {
      const std::int32_t first = std::exchange(begun_, begun_ == 0 ? 1 : client().parts());
      ask(first, begun_, {.kind = kind_},
          encode(max_varint_size + name_.size(), [&](Writer& out) { out.sized(as_bytes(name_)); }));
      return;
    }
    const Kind last = round_;
    if (!failed()) {
      go_on_from(last);
    }
    if (round_ == last) {
      on_abandoned();
    }
  }

  void on_answer(std::int32_t part, const Message& answer) final {
    on_result(round_, part, Reader(answer.payload.bytes()));
  }

  [[nodiscard]] bool needs_every_part() const final {
    return round_ != Kind::commit && round_ != Kind::release;
  }

  [[nodiscard]] bool releasing() const final { return round_ == Kind::release; }

  void rewind() final {
    begun_ = 0;
    round_ = kind_;
  }

  void on_abandoned() final {
    if (std::exchange(round_, Kind::release) != Kind::release) {
      for (std::int32_t part = 0; part < client().parts(); ++part) {
        tell(part, {.kind = Kind::release});
      }
    }
  }

  Kind kind_;
  std::string name_;
  std::int32_t begun_ = 0;
  Kind round_ = kind_;
};

class Saving final : public Session {
 public:
  Saving(Client& client, std::string_view name)
      : Session(client, "save_tables", Kind::save, name),
        rates_(client.handles().unsent_rates()),
        cut_(context().roster().workers),
        entries_(client.parts()) {
    check_snapshot_name(name);
  }

 private:
  void go_on_from(Kind last) override {
    if (last == Kind::save) {
      steps_.clear();
      torn_.reset();
      ask_all({.kind = Kind::write}, order_to_write());
    } else if (last == Kind::write && torn_) {
      give_up(*torn_);
    } else if (last == Kind::write) {
      std::vector<std::byte> all;
      for (const std::vector<std::byte>& entry : entries_) {
        all.insert(all.end(), entry.begin(), entry.end());
      }
      ask_first(1, {.kind = Kind::commit}, all);
    }
  }

  void on_result(Kind round, std::int32_t part, Reader answer) override {
    if (round == Kind::save) {
      for (std::uint64_t& changes : cut_) {
        changes = std::max(changes, answer.varint());
      }
    } else if (round == Kind::write) {
      for (const StepCount& count : read_step_counts(answer)) {
        if (steps_.emplace(count.table, count.steps).first->second != count.steps) {
          torn_ = count;
        }
      }
      const Bytes entry = answer.raw(answer.left());
      entries_[part].assign(entry.begin(), entry.end());
    }
  }

  [[nodiscard]] std::vector<std::byte> order_to_write() const {
    return encode((1 + cut_.size() + 2 * rates_.size()) * max_varint_size, [&](Writer& out) {
      out.fixed(random_token());
      std::ranges::for_each(cut_, [&](std::uint64_t changes) { out.varint(changes); });
      for (const auto& [table, rate] : rates_) {
        out.fixed(table);
        out.fixed(std::bit_cast<std::uint64_t>(rate));
      }
    });
  }

  std::map<std::uint64_t, double> rates_;
  std::vector<std::uint64_t> cut_;
  std::vector<std::vector<std::byte>> entries_;  ///< By part.
  std::map<std::string, std::uint64_t> steps_;   ///< Of synchronous tables.
  std::optional<StepCount> torn_;
};

class Restoring final : public Session {
 public:
  Restoring(Client& client, std::string_view name)
      : Session(client, "restore_tables", Kind::restore, name), tokens_(client.parts()) {
    check_snapshot_name(name);
  }

 private:
  void go_on_from(Kind last) override {
    if (last == Kind::restore) {
      ask_all({.kind = Kind::load});
    } else if (last == Kind::load) {
      check_tokens();
      ask_all({.kind = Kind::install, .lineage = static_cast<std::uint32_t>(random_token())});
    } else if (last == Kind::install) {
      ask_all({.kind = Kind::publish});
    }
  }

  void on_result(Kind round, std::int32_t part, Reader answer) override {
    if (round == Kind::load) {
      tokens_[part] = answer.fixed<std::uint64_t>();
    }
  }

  void check_tokens() const {
    for (std::size_t part = 1; part < tokens_.size(); ++part) {
      if (tokens_[part] != tokens_.front()) {
        fail(Code::mismatch,
             "servers 0 and {} have different snapshots of this name; all servers must share one "
             "snapshot_dir",
             part);
      }
    }
  }

  std::vector<std::uint64_t> tokens_;  ///< By part.
};

class Dropping final : public Session {
 public:
  Dropping(Client& client, std::string_view name)
      : Session(client, "drop_table", Kind::drop, name) {
    check_table_name(name);
  }

 private:
  void go_on_from(Kind last) override {
    if (last != Kind::erase) {
      ask_all({.kind = last == Kind::drop ? Kind::seal : Kind::erase});
    }
  }
};

}  // namespace

Operation& save_tables(Client& client, std::string_view name, const Submission& submission) {
  return (new Saving(client, name))->start(submission);
}

Operation& restore_tables(Client& client, std::string_view name, const Submission& submission) {
  return (new Restoring(client, name))->start(submission);
}

Operation& drop_table(Client& client, std::string_view name, const Submission& submission) {
  return (new Dropping(client, name))->start(submission);
}

}  // namespace pushmesh::store
