// Pushes and pulls.
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

#include "engine/operand.h"
#include "ops/store/client.h"
#include "ops/store/handles.h"
#include "ops/store/keys.h"

namespace pushmesh::store {

/// Sorts the keys of one call out to their servers, each key once however often it was given.
class Route {
 public:
  /// `keys` are those of the caller's rows, in order.
  Route(const Handle& table, Keys keys, std::int32_t servers);

  [[nodiscard]] std::uint32_t count(std::int32_t server) const {
    return starts_[server + 1] - starts_[server];
  }

  /// These two return the end of what they have written.
  std::byte* write_keys(std::int32_t server, std::byte* out) const;
  std::byte* write_values(std::int32_t server, const std::byte* values, Merger::Mode mode,
                          std::byte* out) const;

  /// Copies each of a server's `rows` to all its places in `output`.
  void scatter(std::int32_t server, const std::byte* rows, std::byte* output) const;

 private:
  /// Indices of distinct keys.
  [[nodiscard]] std::span<const std::uint32_t> share(std::int32_t server) const {
    return std::span(order_).subspan(starts_[server], count(server));
  }
  /// How much of the row at `position` the caller's tensor has: a dense table's last is short.
  [[nodiscard]] std::size_t length(std::uint32_t position) const {
    return std::min<std::uint64_t>(layout_.value_bytes, bytes_ - position * layout_.value_bytes);
  }

  Dtype dtype_;
  RowLayout layout_;
  std::uint64_t bytes_;
  Repeats repeats_;
  std::vector<std::uint32_t> order_;
  std::vector<std::uint32_t> starts_;
};

Route::Route(const Handle& table, Keys keys, std::int32_t servers)
    : dtype_(table.declaration().dtype),
      layout_(table.declaration()),
      bytes_(layout_.dense_rows != 0 ? table.declaration().width * dtype_.bits / 8
                                     : keys.size() * layout_.value_bytes),
      repeats_(keys),
      order_(repeats_.distinct().size()),
      starts_(servers + 1) {
  const Keys distinct = repeats_.distinct();
  if (servers == 1) {
    std::iota(order_.begin(), order_.end(), 0);
    starts_.back() = static_cast<std::uint32_t>(distinct.size());
    return;
  }
  const Placement placement(table.name(), layout_, servers);
  std::vector<std::uint32_t> owners(distinct.size());
  for (std::size_t index = 0; index < distinct.size(); ++index) {
    owners[index] = placement.owner(distinct[index]);
    ++starts_[owners[index] + 1];
  }
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  std::vector<std::uint32_t> ends = starts_;
  for (std::uint32_t index = 0; index < distinct.size(); ++index) {
    order_[ends[owners[index]]++] = index;
  }
}

std::byte* Route::write_keys(std::int32_t server, std::byte* out) const {
  for (const std::uint32_t index : share(server)) {
    std::memcpy(out, &repeats_.distinct()[index], sizeof(Key));
    out += sizeof(Key);
  }
  return out;
}

std::byte* Route::write_values(std::int32_t server, const std::byte* values, Merger::Mode mode,
                               std::byte* out) const {
  const std::size_t size = layout_.value_bytes;
  const auto row_at = [&](std::uint32_t position) { return values + position * size; };
  Merger merger(mode, dtype_, layout_.width);
  for (const std::uint32_t index : share(server)) {
    if (const std::byte* row = merger.merge(repeats_, index, row_at, out); row != out) {
      const std::size_t given = length(repeats_.first(index));
      std::memcpy(out, row, given);
      std::fill(out + given, out + size, std::byte{});
    }
    out += size;
  }
  return out;
}

void Route::scatter(std::int32_t server, const std::byte* rows, std::byte* output) const {
  const std::size_t size = layout_.value_bytes;
  for (const std::uint32_t index : share(server)) {
    for (auto at = repeats_.first(index); at != Repeats::end; at = repeats_.next(at)) {
      std::memcpy(output + at * size, rows, length(at));
    }
    rows += size;
  }
}

namespace {

bool same_view(const Tensor* one, const Tensor* other) {
  if (one == nullptr || other == nullptr) {
    return one == other;
  }
  return first_byte(*one) == first_byte(*other) && one->device.type == other->device.type &&
         one->device.id == other->device.id && same_dtype(one->dtype, other->dtype) &&
         element_count(*one) == element_count(*other) && is_contiguous(*one) &&
         is_contiguous(*other);
}

/// Keys and the tensor of their rows.
class Side {
 public:
  /// `role` names the tensor in errors.
  Side(const Handle& table, KeyedTensor given, Operand::Use use, const char* role,
       const Memory& memory)
      : table_(table), dense_(has(table.declaration(), PUSHMESH_TABLE_DENSE)) {
    try {
      if (dense_ != (given.keys == nullptr)) {
        fail(Code::invalid_argument, "{}",
             dense_ ? "it is dense, and takes no keys" : "it is keyed, and needs keys");
      }
      if (!dense_) {
        keys.assign(*given.keys, Operand::Use::source, memory);
        check_keys();
      }
      rows.assign(*given.tensor, use, memory);
      check_rows(role);
    } catch (const Error& error) {
      fail(error.status().code(), "table \"{}\": {}", table.name(), error.what());
    }
  }

  /// Once the keys are loaded.
  [[nodiscard]] std::shared_ptr<const Route> route(std::int32_t servers) const {
    std::vector<Key> list(dense_ ? RowLayout(table_.declaration()).dense_rows
                                 : element_count(keys.tensor()));
    if (dense_) {
      std::iota(list.begin(), list.end(), 0);
    } else if (keys.tensor().dtype.bits == 64) {
      copy_bytes(reinterpret_cast<std::byte*>(list.data()), keys.data(), keys.size());
    } else {
      Reader in({keys.data(), keys.size()});
      std::ranges::generate(list, [&] { return static_cast<Key>(in.fixed<std::int32_t>()); });
    }
    return std::make_shared<const Route>(table_, list, servers);
  }

  [[nodiscard]] std::uint32_t paths() const { return keys.paths() | rows.paths(); }

  Operand keys;
  Operand rows;

 private:
  void check_keys() const {
    const Dtype dtype = keys.tensor().dtype;
    if (!same_dtype(dtype, {PUSHMESH_DTYPE_INT, 64, 1}) &&
        !same_dtype(dtype, {PUSHMESH_DTYPE_UINT, 64, 1}) &&
        !same_dtype(dtype, {PUSHMESH_DTYPE_INT, 32, 1})) {
      fail(Code::invalid_argument, "keys must be int64, uint64 or int32, not {}",
           dtype_name(dtype));
    }
    if (element_count(keys.tensor()) > max_keys) {
      fail(Code::invalid_argument, "a call takes at most {} keys, not {}", max_keys,
           element_count(keys.tensor()));
    }
  }

  void check_rows(const char* role) const {
    const Tensor& tensor = rows.tensor();
    const std::uint64_t width = table_.declaration().width;
    const std::uint64_t count = dense_ ? 1 : element_count(keys.tensor());
    if (!same_dtype(tensor.dtype, table_.declaration().dtype)) {
      fail(Code::invalid_argument, "its dtype is {}, but the {} tensor is {}",
           dtype_name(table_.declaration().dtype), role, describe(tensor));
    }
    if (dense_ && element_count(tensor) != width) {
      fail(Code::invalid_argument, "it has {} elements, but the {} tensor is {}", width, role,
           describe(tensor));
    }
    const bool any_shape = dense_ || width == 1 || count == 0;
    if (!any_shape &&
        (tensor.ndim == 0 || static_cast<std::uint64_t>(shape_of(tensor).back()) != width)) {
      fail(Code::invalid_argument, "its rows have width {}, but the {} tensor is {}", width, role,
           describe(tensor));
    }
    if (element_count(tensor) != count * width) {
      fail(Code::invalid_argument, "{} keys need {} rows of width {}, but the {} tensor is {}",
           count, count, width, role, describe(tensor));
    }
  }

  const Handle& table_;
  bool dense_;
};

/// Rows are copied between the caller's tensors and payloads, so no peer ever touches the former.
class Access final : public TableOp {
 public:
  Access(Client& client, std::shared_ptr<Handle> table, Kind kind, KeyedTensor push,
         KeyedTensor pull)
      : TableOp(client,
                kind == Kind::assign     ? "assign"
                : kind == Kind::pull     ? "pull"
                : pull.tensor == nullptr ? "push"
                                         : "push_pull",
                {table.get(), pull.tensor != nullptr, push.tensor != nullptr}),
        table_(std::move(table)),
        kind_(kind) {
    table_->check_usable();
    row_bytes_ = RowLayout(table_->declaration()).value_bytes;
    if (push.tensor != nullptr) {
      push_.emplace(*table_, push, Operand::Use::source, "values", context().memory());
    }
    if (pull.tensor != nullptr) {
      pull_.emplace(*table_, pull, Operand::Use::destination, "output", context().memory());
    }
    same_keys_ = push_ && pull_ && same_view(push.keys, pull.keys);
    if (kind == Kind::push) {
      learning_rate_ = table_->take_learning_rate();
      if (table_->declaration().consistency == PUSHMESH_CONSISTENCY_SYNC) {
        tally().synchronous = table_;
      }
    }
  }

 private:
  void load() override {
    note_paths((push_ ? push_->paths() : 0) | (pull_ ? pull_->paths() : 0));
    if (push_) {
      push_->keys.load();
      push_->rows.load();
    }
    if (pull_ && !same_keys_) {
      pull_->keys.load();
    }
  }

  bool copying() override {
    const auto busy = [](std::optional<Side>& side) {
      return side && (side->keys.copying() || side->rows.copying());
    };
    return busy(push_) || busy(pull_);
  }

  void next_round() override {
    if (!std::exchange(sent_, true)) {
      send();
    } else if (tally().torn()) {
      const Tally step = std::exchange(tally(), {});
      amend_failure(
          fmt::format("; other servers took the step, so the table is lost: {}", remedy_for_loss));
      invalidate(table_->id(), step.lineage, torn_step(table_->name(), step.refusal));
    } else if (tally().partial()) {
      amend_failure("; the other servers have changed their rows");
    } else if (pull_ && !failed()) {
      pull_->rows.store(row_count(pull_->rows.tensor()));
    }
  }

  void on_abandoned() override {
    if (push_ && status().code() == Code::timeout) {
      amend_failure("; it was sent and still counts, so do not repeat it");
    }
  }

  void send() {
    table_->check_usable();
    const std::shared_ptr<const Route> pushed = push_ ? push_->route(client().parts()) : nullptr;
    if (pull_) {
      pulled_ = same_keys_ ? pushed : pull_->route(client().parts());
    }
    std::vector<PartRequest> requests;
    for (std::int32_t server = 0; server < client().parts(); ++server) {
      if (pushed || pulled_->count(server) != 0) {
        requests.push_back(compose(server, pushed.get()));
      }
    }
    ask(std::move(requests));
    bulk_.set(context().activity(), pull_ && pull_->rows.size() > Payload::max_eager);
  }

  PartRequest compose(std::int32_t server, const Route* pushed) {
    const Head head{.kind = kind_,
                    .same_keys = same_keys_,
                    .pushed = pushed != nullptr ? pushed->count(server) : 0,
                    .pulled = pulled_ ? pulled_->count(server) : 0,
                    .table = table_->id(),
                    .learning_rate = std::bit_cast<std::uint64_t>(learning_rate_)};
    Payload payload = client().allocate(head.payload_size(row_bytes_));
    std::byte* out = payload.data();
    if (pushed != nullptr) {
      out = pushed->write_keys(server, out);
    }
    if (pulled_ && !same_keys_) {
      out = pulled_->write_keys(server, out);
    }
    if (pushed != nullptr) {
      const bool replaces =
          kind_ == Kind::assign || table_->declaration().update == PUSHMESH_UPDATE_ASSIGN;
      pushed->write_values(server, push_->rows.data(),
                           replaces ? Merger::Mode::last : Merger::Mode::sum, out);
    }
    return {server, head, std::move(payload)};
  }

  void on_answer(std::int32_t server, const Message& reply) override {
    const Payload& answer = reply.payload;
    if (answer.size() != (pulled_ ? pulled_->count(server) * row_bytes_ : 0)) {
      fail_malformed("a reply has the wrong number of rows");
    }
    if (pulled_) {
      pulled_->scatter(server, answer.bytes().data(), pull_->rows.data());
    }
  }

  void release() override {
    bulk_.set(context().activity(), false);
    push_.reset();
    pull_.reset();
    pulled_.reset();
  }

  std::shared_ptr<Handle> table_;
  Kind kind_;
  double learning_rate_ = 0;
  std::uint64_t row_bytes_;
  bool same_keys_;
  bool sent_ = false;
  std::optional<Side> push_;
  std::optional<Side> pull_;
  std::shared_ptr<const Route> pulled_;
  BulkMark bulk_;
};

}  // namespace

Operation& access_rows(Client& client, std::shared_ptr<Handle> table, Kind kind, KeyedTensor push,
                       KeyedTensor pull, const Submission& submission) {
  const std::string_view name = table->name();
  return (new Access(client, std::move(table), kind, push, pull))->start(submission, name);
}

}  // namespace pushmesh::store
