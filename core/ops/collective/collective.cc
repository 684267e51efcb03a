#include "ops/collective/collective.h"

#include <algorithm>

#include "ops/collective/collectives.h"
#include "ops/collective/description.h"

namespace pushmesh::collective {
namespace {

/// An allreduce takes one step if a member then sends no more than these to one peer, and to all.
constexpr std::uint64_t largest_eager = std::uint64_t{8} << 10;
constexpr std::uint64_t most_eager = std::uint64_t{32} << 10;

bool fits_one_step(const Arguments& call, const Group& group) {
  if (call.kind != Kind::allreduce || call.reduce_options.schedule != PUSHMESH_SCHEDULE_AUTO) {
    return false;
  }
  const std::uint64_t size = checked_bytes(*call.input);
  return size <= largest_eager && size * (group.coordinators().size() - 1) <= most_eager;
}

const Tensor* required(const Tensor* tensor, const char* name) {
  if (tensor == nullptr) {
    pushmesh::fail(Code::invalid_argument, "`{}` is null", name);
  }
  return tensor;
}

void check_output(Kind kind, const Tensor& input, const Tensor& output) {
  const bool whole = kind == Kind::allreduce || kind == Kind::reduce;
  if (!same_dtype(input.dtype, output.dtype) ||
      (whole && element_count(input) != element_count(output))) {
    pushmesh::fail(Code::invalid_argument, "the input is {}, but the output is {}", describe(input),
                   describe(output));
  }
}

/// Only some kinds can work in place, and then only exactly.
void check_overlap(Kind kind, const Operand& input, const Operand& output) {
  const bool apart = !overlap({input.data(), input.size()}, output.data(), output.size());
  const bool exact = input.data() == output.data() && kind <= Kind::reduce;
  if (!apart && !exact && kind != Kind::allgather && kind != Kind::gather) {
    pushmesh::fail(Code::invalid_argument, "the input and the output of {} overlap",
                   kind_name(kind));
  }
}

}  // namespace

void Collective::check(Arguments call, const Submission& submission) {
  group_ = call.group ? call.group : collectives_.everyone();
  if (has_root(call.kind) && group_->index_of(call.root) < 0) {
    pushmesh::fail(Code::invalid_argument, "root {} is not one of the group's {} workers",
                   call.root, group_->size());
  }
  if (submission.name.size() > max_name) {
    pushmesh::fail(Code::invalid_argument, "a name of {} bytes; the limit is {}",
                   submission.name.size(), max_name);
  }
  choose_tensors(call);
  const bool eager = fits_one_step(call, *group_);
  const bool too_many = reduces(call.kind) && group_->ranks.size() > DeviceMemory::max_terms;
  take_tensors(call.input, call.output,
               eager || too_many ? Operand::Reach::host : Operand::Reach::anywhere);
  description_.eager = eager;
  if (call.input != nullptr && call.output != nullptr) {
    check_output(call.kind, *call.input, *call.output);
    check_overlap(call.kind, input(), output());
  }
  describe_call(call);
  if (!name_.empty() || !submission.name.empty()) {
    name_ = call.kind == Kind::join || group_->scoped() ? "" : submission.name;
  }
}

bool Collective::stays_checked(const Arguments& call) const {
  return plain() && (call.group || group_ == collectives_.everyone());
}

void Collective::submit(const Submission& submission) {
  collectives_.describe_host(description_);
  reported_.clear();
  // One that follows others that are pending is likely to be followed itself, and shares a frame.
  open(description_.kind, submission,
       group_->scoped() ||
           (description_.eager && !group_->has_one_coordinator() && collectives_.idle()));
  allocated_.reset();
  description_.ticket = ticket();
  description_.priority = submission.priority;
  description_.stamp = collectives_.next_stamp(*group_, description_.kind);
}

/// Leaves in `call` the tensors that this member reads and writes.
void Collective::choose_tensors(Arguments& call) const {
  const bool is_root = call.root == context().self().rank;
  switch (call.kind) {
    case Kind::allreduce:
    case Kind::reduce:
      call.output = call.output != nullptr ? call.output : call.input;
      call.output = call.kind == Kind::allreduce || is_root ? call.output : nullptr;
      break;
    case Kind::reduce_scatter:
      required(call.output, "output");
      break;
    case Kind::broadcast:
      required(call.input, "tensor");
      call.output = is_root ? nullptr : std::exchange(call.input, nullptr);
      return;
    case Kind::gather:
      call.output = is_root ? call.output : nullptr;
      break;
    case Kind::scatter:
      required(call.output, "output");
      call.input = is_root ? required(call.input, "input") : nullptr;
      return;
    case Kind::barrier:
    case Kind::join:
      return;
    default:
      break;
  }
  required(call.input, "input");
}

void Collective::describe_call(const Arguments& call) {
  Description& own = description_;
  own.kind = call.kind;
  own.root = has_root(call.kind) ? call.root : -1;
  own.reduce_options = call.reduce_options;
  own.dtype = {PUSHMESH_DTYPE_UINT, 8, 1};
  own.shape.clear();
  if (const Tensor* tensor = call.input != nullptr ? call.input : call.output) {
    own.dtype = tensor->dtype;
    own.shape.assign(tensor->shape, tensor->shape + tensor->ndim);
  }
  own.output_count =
      call.output != nullptr ? std::optional(element_count(*call.output)) : std::nullopt;
  if (reduces(call.kind)) {
    own.reduce_options.check(call.kind, own.dtype);
  }
  const std::uint64_t piece = call.kind == Kind::scatter ? *own.output_count : own.row_length();
  if (call.kind >= Kind::allgather && piece * element_bits(own.dtype) % 8 != 0) {
    pushmesh::fail(Code::invalid_argument, "{} cannot be cut or joined on whole bytes",
                   describe(own.layout()));
  }
  own.splits.clear();
  if (call.kind == Kind::alltoall) {
    describe_splits(call.splits);
  }
  own.on_device = device_ != nullptr;
  own.payload = own.eager ? Bytes(input().data(), input().size()) : Bytes();
}

void Collective::describe_splits(std::span<const std::int64_t> splits) {
  const std::uint64_t rows = row_count(description_.layout());
  const std::size_t members = group_->ranks.size();
  if (splits.empty()) {
    if (rows % members != 0) {
      pushmesh::fail(Code::invalid_argument,
                     "{} rows cannot be shared equally among {} workers; give splits", rows,
                     members);
    }
    description_.splits.assign(members, rows / members);
    return;
  }
  std::uint64_t total = 0;
  for (const std::int64_t split : splits) {
    if (split < 0 || std::cmp_greater(split, rows)) {
      pushmesh::fail(Code::invalid_argument, "a split of {} rows, but the input has {}", split,
                     rows);
    }
    total += description_.splits.emplace_back(split);
  }
  if (splits.size() != members || total != rows) {
    pushmesh::fail(
        Code::invalid_argument,
        "{} splits add up to {} rows, but the group has {} workers and the input {} rows",
        splits.size(), total, members, rows);
  }
}

/// Returns whether a barrier of a Scope has to ask its coordinator.
bool Collective::enter_scope() {
  if (failed()) {
    return false;
  }
  if (group_->passes != 0) {
    --group_->passes;
    succeed();
  } else if (const Status why = group_->disruption(members()); !why.ok()) {
    fail(why);
  }
  return waiting();
}

void Collective::pass() {
  withdraw({Code::cancelled, "passed"});
  succeed();
}

void Collective::announce() {
  if (group_->scoped() && !enter_scope()) {
    return;
  }
  description_.given_up = failed();
  const Status cause = failed() ? cause_for_others() : Status();
  const std::size_t bound = 2 * max_varint_size + group_->bound() + name_.size() +
                            description_.bound() + (failed() ? status_bound(cause) : 0);
  const auto fill = [&](Writer& out) {
    write_announcement(out, *group_, name_,
                       description_.kind == Kind::join ? CallForm::join : CallForm::call);
    description_.write(out, true);
    if (description_.given_up) {
      write_status(out, cause);
    }
  };
  bool is_coordinator = false;
  for (const std::int32_t rank : group_->coordinators()) {
    if (rank == self_index()) {
      is_coordinator = true;
    } else if (announce_at_once_) {
      members().at(rank).send(Service::collective, Message::announce, bound, fill);
    } else {
      members().at(rank).send_soon(Service::collective, Message::announce, bound, fill);
    }
  }
  if (is_coordinator) {
    collectives_.coordinator().announce(group_, name_, description_, cause);
  } else if (members().absent(group_->ranks[0])) {
    fail(members().absence_status(group_->ranks[0]));
  }
}

void Collective::withdraw(const Status& cause) {
  for (const std::int32_t rank : group_->coordinators()) {
    if (rank == self_index()) {
      collectives_.coordinator().poison(rank, ticket(), cause);
    } else {
      send_abort(members().at(rank), {ticket(), 0, cause});
    }
  }
}

void Collective::on_absence_while_waiting(const Peer& peer) {
  const std::int32_t rank = members().index_of(peer.id());
  if (group_->has_one_coordinator() && group_->ranks[0] != self_index()) {
    if (rank == group_->ranks[0]) {
      fail(members().absence_status(rank));
    }
  } else if (group_->index_of(rank) >= 0 &&
             !collectives_.coordinator().holds(self_index(), ticket())) {
    // The coordinator ran out of memory while it gave its outcome, which cost a member's link.
    fail(members().absence_status(rank));
  }
}

std::string Collective::awaited_while_waiting() const {
  std::string known = collectives_.coordinator().awaited_by(self_index(), ticket());
  if (!known.empty()) {
    return known;
  }
  return reported_.empty() ? "the other members" : reported_;
}

/// A member that is not the coordinator waits for the coordinator, which waits for the rest if it
/// has called.
std::vector<NodeId> Collective::nodes_while_waiting() const {
  const NodeId coordinator = members().id_at(group_->ranks.front());
  return group_->has_one_coordinator() && coordinator != context().self()
             ? std::vector{coordinator}
             : collectives_.coordinator().absent_from(self_index(), ticket());
}

bool Collective::is_described_in(const Descriptions& calls) const {
  const Description& own = calls[group_->index_of(context().self().rank)];
  return own.ticket == ticket() && own.kind == description_.kind &&
         own.shape == description_.shape && !description_.eager;
}

void Collective::on_agreed(const Descriptions& calls) {
  if (description_.kind == Kind::join) {
    const auto fewer = [](const Description& a, const Description& b) {
      return a.stamp <= b.stamp;
    };
    const Description* last = calls.begin();
    for (const Description& call : calls) {
      last = fewer(*last, call) ? &call : last;
    }
    result_.rank = group_->ranks[static_cast<std::size_t>(last - calls.begin())];
  }
  if (description_.eager) {
    reduce_eager(calls, output().data(), collectives_.executor().terms);
  }
  if (description_.eager || description_.kind >= Kind::barrier) {
    succeed();
    return;
  }
  execute(Agreement{*group_, calls, context().roster().servers});
}

void Collective::prepare_output(const Descriptions& calls) {
  if (joins_rows(description_.kind) &&
      (description_.kind != Kind::gather || description_.root == context().self().rank)) {
    prepare_rows(calls);
  }
}

void Collective::prepare_rows(const Descriptions& calls) {
  const int self = group_->index_of(context().self().rank);
  std::int64_t total = 0;
  std::uint64_t before = 0;
  rows_.clear();
  for (const Description& from : calls) {
    before = std::cmp_equal(rows_.size(), self) ? static_cast<std::uint64_t>(total) : before;
    total += rows_.emplace_back(static_cast<std::int64_t>(rows_sent(from, self)));
  }
  result_.rows = rows_.data();
  result_.row_count = rows_.size();
  if (output_rows_) {
    const std::byte* own_piece =
        output().data() + description_.bytes_of(before * description_.row_length());
    if (input().data() != own_piece) {
      check_overlap(Kind::alltoall, input(), output());
    }
    return;
  }
  result_shape_ = description_.shape;
  result_shape_.resize(std::max<std::size_t>(result_shape_.size(), 1));
  result_shape_[0] = total;
  result_tensor_ = {.device = device_of(device_),
                    .ndim = static_cast<std::int32_t>(result_shape_.size()),
                    .dtype = description_.dtype,
                    .shape = result_shape_.data()};
  allocated_ = context().memory().heap_of(device_).allocate(checked_bytes(result_tensor_));
  result_tensor_.data = allocated_.buffer().data;
  result_.tensor = &result_tensor_;
}

void Collective::on_done(const Peer& from, Bytes contents) {
  if (description_.kind == Kind::barrier) {
    succeed();
    return;
  }
  if (!description_.eager || contents.size() != output().size()) {
    GroupOp::on_done(from, contents);
  }
  copy_bytes(output().data(), contents.data(), contents.size());
  succeed();
}

void Collective::recycle() noexcept {
  allocated_.reset();
  constexpr std::size_t modest = 8192;
  collectives_.take_back(std::unique_ptr<Collective>(this), plan().steps.capacity() > modest);
}

}  // namespace pushmesh::collective
