// Opening, leaving and querying a table.
#include <algorithm>
#include <optional>
#include <utility>

#include "ops/store/client.h"

namespace pushmesh::store {
namespace {

class Opening final : public TableOp {
 public:
  Opening(Client& client, std::shared_ptr<Handle> table, const Declaration* declaration)
      : TableOp(client, "open_table"), table_(std::move(table)) {
    check_table_name(table_->name());
    try {
      if (declaration != nullptr) {
        declaration_ = declared(*declaration, table_->name());
        check_copies(*declaration_, client.parts());
      }
    } catch (const Error& error) {
      fail(error.status().code(), "table \"{}\": {}", table_->name(), error.what());
    }
  }

 private:
  void next_round() override {
    if (failed()) {
      return;
    }
    if (table_->dropped()) {
      fail(Code::invalid_argument, "the table was dropped meanwhile");
    }
    if (told_ < client().parts()) {
      const std::int32_t first = std::exchange(told_, told_ == 0 ? 1 : client().parts());
      ask(first, told_, {.kind = Kind::open}, request());
    } else if (found_.last_step < found_.latest_step && found_.comparable) {
      // The workers that pushed went before they could see this.
      const Status loss = torn_step(table_->name());
      note_failure(loss);
      invalidate(table_->id(), found_.lineage, loss);
    } else {
      table_->mark_open();
    }
  }

  [[nodiscard]] std::vector<std::byte> request() const {
    return encode(max_varint_size + max_table_name + stated_declaration_size, [&](Writer& out) {
      out.sized(as_bytes(table_->name()));
      if (declaration_) {
        write_stated_declaration(out, *declaration_);
      }
    });
  }

  void on_answer(std::int32_t part, const Message& answer) override {
    Reader in(answer.payload.bytes());
    const Declaration declaration = read_stated_declaration(in);
    const std::uint64_t step = in.varint();
    const std::uint64_t cohort = in.varint();
    if (part == 0) {
      client().handles().add(table_, declaration);
      declaration_ = declaration;
      found_ = {.lineage = answer.head.lineage, .cohort = cohort};
    }
    found_.comparable =
        found_.comparable && answer.head.lineage == found_.lineage && cohort == found_.cohort;
    found_.latest_step = std::max(found_.latest_step, step);
    if (in.varint(1) != 0) {
      found_.last_step = std::min(found_.last_step, step);
    }
  }

  [[nodiscard]] bool needs_every_part() const override { return true; }
  void rewind() override { told_ = 0; }

  /// What the parts have said of their steps.
  struct Steps {
    std::uint32_t lineage = 0;
    std::uint64_t cohort = 0;
    bool comparable = true;  ///< All have the same of those two.
    std::uint64_t latest_step = 0;
    std::uint64_t last_step = UINT64_MAX;  ///< Of the parts that can take no more.
  };

  std::shared_ptr<Handle> table_;
  std::optional<Declaration> declaration_;
  std::int32_t told_ = 0;
  Steps found_;
};

/// One request without a payload, to every server.
class BroadcastRequest : public TableOp {
 public:
  BroadcastRequest(Client& client, std::shared_ptr<Handle> table, Kind kind)
      : TableOp(client, kind == Kind::leave ? "leave" : "query",
                {table.get(), kind == Kind::query, kind == Kind::leave}),
        table_(std::move(table)),
        kind_(kind) {
    table_->check_usable();
  }

  TableOp& start(const Submission& submission) {
    return TableOp::start(submission, table_->name());
  }

 private:
  void next_round() override {
    if (!std::exchange(sent_, true)) {
      table_->check_usable();
      ask(0, client().parts(), {.kind = kind_, .table = table_->id()});
    } else if (kind_ == Kind::leave && !failed() && !table_->dropped()) {
      client().handles().on_left(table_->id());
    }
  }

  std::shared_ptr<Handle> table_;
  Kind kind_;
  bool sent_ = false;
};

class Query final : public BroadcastRequest {
 public:
  Query(Client& client, std::shared_ptr<Handle> table)
      : BroadcastRequest(client, std::move(table), Kind::query),
        rows_(client.parts()),
        stats_{.step = UINT64_MAX,
               .server_rows = rows_.data(),
               .server_count = rows_.size(),
               .copies = 2} {}

  [[nodiscard]] const pushmesh_table_stats* stats() const {
    return done() && !failed() ? &stats_ : nullptr;
  }

 private:
  void on_answer(std::int32_t part, const Message& answer) override {
    Reader in(answer.payload.bytes());
    stats_.rows += rows_[part] = in.varint();
    stats_.bytes += in.varint();
    stats_.step = std::min(stats_.step, in.varint());
    // The primary may have yet to notice that its backup has gone.
    stats_.copies =
        std::min(client().router().backup(part).gone() ? 1 : stats_.copies, in.varint());
  }

  std::vector<std::uint64_t> rows_;
  pushmesh_table_stats stats_;
};

}  // namespace

Operation& open_table(Client& client, std::shared_ptr<Handle> table, const Declaration* declaration,
                      const Submission& submission) {
  const std::string_view name = table->name();
  return (new Opening(client, std::move(table), declaration))->start(submission, name);
}

Operation& leave_table(Client& client, std::shared_ptr<Handle> table,
                       const Submission& submission) {
  return (new BroadcastRequest(client, std::move(table), Kind::leave))->start(submission);
}

Operation& query_table(Client& client, std::shared_ptr<Handle> table,
                       const Submission& submission) {
  return (new Query(client, std::move(table)))->start(submission);
}

const pushmesh_table_stats* stats_of(const Operation& operation) {
  const auto* query = dynamic_cast<const Query*>(&operation);
  return query == nullptr ? nullptr : query->stats();
}

}  // namespace pushmesh::store
