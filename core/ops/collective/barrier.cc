#include "ops/collective/barrier.h"

#include <algorithm>
#include <numeric>

#include "ops/collective/collectives.h"

namespace pushmesh::collective {
namespace {

std::shared_ptr<const Group> group_of(const Membership& members, Scope scope) {
  const Role role = members.self().role;
  if (scope != Scope::all && (scope == Scope::workers) != (role == Role::worker)) {
    fail(Code::invalid_argument, "a {} cannot enter a barrier of {}", role_name(role),
         scope == Scope::workers ? "workers" : "servers");
  }
  if (scope == Scope::workers) {
    return Group::create_standing(members.epoch_members().ranks);
  }
  if (members.member(members.self()).newcomer()) {
    fail(Code::invalid_argument, "a barrier with servers is only for nodes that started the job");
  }
  const Roster& roster = members.roster();
  std::vector<std::int32_t> indices(scope == Scope::all ? roster.founders() : 0);
  std::iota(indices.begin(), indices.end(), 0);
  for (std::int32_t rank = 0; rank < roster.founding_servers(); ++rank) {
    indices.push_back(roster.workers + rank);
  }
  return Group::create_standing(std::move(indices));
}

}  // namespace

void Barrier::submit(std::shared_ptr<BarrierTree> tree, const Submission& submission) {
  tree_ = std::move(tree);
  take_tensors(nullptr, nullptr, Operand::Reach::host);
  open(Kind::barrier, submission, true);
}

void Barrier::announce() {
  if (!failed()) {
    tree_->enter(*this);
  }
}

void Barrier::withdraw(const Status& /*cause*/) { tree_->withdraw(*this); }

std::string Barrier::awaited_while_waiting() const {
  const std::vector<NodeId> missing = tree_->missing();
  return missing.empty() ? "the other members" : to_string(missing);
}

std::vector<NodeId> Barrier::nodes_while_waiting() const { return tree_->awaited(); }

void Barrier::recycle() noexcept {
  tree_.reset();
  collectives_.take_back(std::unique_ptr<Barrier>(this));
}

BarrierTree::BarrierTree(Context& context, Scope scope)
    : context_(context),
      members_(context.members()),
      scope_(scope),
      epoch_(scope == Scope::workers ? members_.epoch() : 0),
      group_(group_of(members_, scope)),
      self_(group_->index_of(members_.index_of(context.self()))) {
  if (self_ < 0) {
    fail_malformed("a barrier was announced to a node that is not in it");
  }
  const TreeNode node(Hosts(*group_, members_), self_);
  parent_ = node.parent;
  for (const Butterfly::Edge& edge : node.children) {
    children_.push_back({edge});
  }
  present_.resize(is_root() ? group_->ranks.size() : 0);
  on_absence();
}

template <typename Fill>
void BarrierTree::send(int member, Topic topic, std::size_t bound, const Fill& fill) {
  peer(member).send(Service::collective, Message::barrier, 2 * max_varint_size + bound,
                    [&](Writer& out) {
                      out.varint(epoch_);
                      out.fixed(scope_);
                      out.fixed(topic);
                      fill(out);
                    });
}

void BarrierTree::enter(Barrier& barrier) {
  const Status disruption =
      scope_ == Scope::workers ? Status() : members_.disruption(scope_ == Scope::all);
  if (passed_ < released_) {
    ++passed_;
    barrier.pass();
  } else if (!broken_.ok() || !disruption.ok()) {
    barrier.fail(disruption.ok() ? broken_ : disruption);
  } else {
    auto entry = spare_entries_.take();
    entry.key() = barrier.ticket();
    entry.mapped() = &barrier;
    waiting_.insert(waiting_.end(), std::move(entry));
    note_arrival(self_);
    count();
    if (!members_.absentees().empty()) {
      tell_presence();
    }
  }
}

void BarrierTree::withdraw(const Barrier& barrier) {
  if (auto entry = waiting_.extract(barrier.ticket())) {
    spare_entries_.give(std::move(entry));
    count();
    if (said_present_) {
      tell_presence();
    }
  }
}

void BarrierTree::note_arrival(int member) {
  if (!since_) {
    since_ = context_.moment();
    next_warning_ = *since_ + stall_warning;
  }
  if (member >= 0 && context_.journal().timing()) {
    context_.journal().note_arrival(members_.id_at(group_->ranks[member]), *since_,
                                    context_.moment());
  }
}

void BarrierTree::count() {
  std::uint64_t least = passed_ + waiting_.size();
  for (const Child& child : children_) {
    least = std::min(least, child.entered);
  }
  least = std::max(least, released_);
  if (!broken_.ok() || std::exchange(reported_, least) == least) {
    return;
  }
  if (is_root()) {
    release(least);
  } else {
    send(parent_, Topic::entered, max_varint_size, [&](Writer& out) { out.varint(least); });
  }
}

void BarrierTree::release(std::uint64_t released) {
  released_ = released;
  reported_ = std::max(reported_, released);
  since_.reset();
  ticks_ = 0;
  said_present_ = false;
  present_.assign(present_.size(), false);
  missing_.clear();
  for (Child& child : children_) {
    child.entered = std::max(child.entered, released);
    send(child.edge.member, Topic::released, max_varint_size,
         [&](Writer& out) { out.varint(released); });
  }
  for (; passed_ < released_ && !waiting_.empty(); ++passed_) {
    Barrier& oldest = *waiting_.begin()->second;
    spare_entries_.give(waiting_.extract(waiting_.begin()));
    oldest.pass();
  }
}

void BarrierTree::on_message(const Peer& from, Reader& body) {
  const auto topic = body.fixed<Topic>();
  const std::int32_t index = members_.index_of(from.id());
  const auto child = std::ranges::find(
      children_, index, [&](const Child& each) { return group_->ranks[each.edge.member]; });
  if (child != children_.end()) {
    on_child(*child, topic, body);
  } else if (!is_root() && group_->ranks[parent_] == index) {
    on_parent(topic, body);
  } else if (scope_ == Scope::workers || members_.disruption(true).ok()) {
    // Otherwise a node may have been replaced, and the trees differ.
    fail_malformed("a barrier was announced to the wrong node");
  }
}

void BarrierTree::on_child(Child& child, Topic topic, Reader& body) {
  if (topic == Topic::broken) {
    child.told = true;
    break_off(read_cause(body));
  } else if (!broken_.ok()) {
    if (!std::exchange(child.told, true)) {
      tell_broken(child.edge.member);
    }
  } else if (topic == Topic::entered) {
    const std::uint64_t before = std::exchange(child.entered, body.varint(released_ + max_pending));
    if (child.entered > std::max(before, released_)) {
      note_arrival(child.edge.single ? child.edge.member : -1);
    }
    count();
  } else if (topic == Topic::presence) {
    const bool current = body.varint() == released_;
    const auto member = static_cast<int>(body.varint(group_->size() - 1));
    if (const bool waits = body.fixed<std::uint8_t>() != 0; current) {
      note_presence(member, waits);
    }
  } else {
    fail_malformed("a barrier's message is out of place");
  }
}

void BarrierTree::on_parent(Topic topic, Reader& body) {
  if (topic == Topic::broken) {
    break_off(read_cause(body));
  } else if (topic == Topic::released) {
    release(std::max(released_, body.varint(released_ + max_pending)));
  } else if (topic == Topic::missing) {
    if (body.varint() == released_) {
      missing_ = read_members(body, group_->size());
      tell_missing();
    }
  } else {
    fail_malformed("a barrier's message is out of place");
  }
}

Status BarrierTree::loss_of(int member) const {
  if (scope_ != Scope::workers) {
    const Status& first = members_.disruption(scope_ == Scope::all);
    return first.ok() ? members_.absence_status(group_->ranks[member]) : first;
  }
  const std::int32_t culprit = members_.culprit([](std::int32_t) { return true; });
  return members_.absence_status(culprit >= 0 ? culprit : group_->ranks[member]);
}

/// A member that has closed or regrouped may have passed a barrier whose release is on its way
/// here. So only its neighbours and the root, which have seen that release, take it as the end.
void BarrierTree::on_absence() {
  if (!broken_.ok()) {
    return;
  }
  const auto absent = [&](int member) { return members_.absent(group_->ranks[member]); };
  const auto child =
      std::ranges::find_if(children_, [&](const Child& each) { return absent(each.edge.member); });
  const bool disrupted = scope_ == Scope::workers ? !members_.absentees().empty()
                                                  : !members_.disruption(scope_ == Scope::all).ok();
  const auto lost = [&](std::int32_t rank) {
    return members_.at(rank).gone() && !members_.at(rank).left_cleanly();
  };
  if (child != children_.end()) {
    break_off(loss_of(child->edge.member));
  } else if (is_root() ? disrupted : absent(parent_)) {
    break_off(loss_of(is_root() ? self_ : parent_));
  } else if (scope_ == Scope::workers && members_.culprit(lost) >= 0) {
    break_off(loss_of(self_));
  } else if (disrupted) {
    tell_presence();  // Which the first that knows answers.
  }
}

void BarrierTree::break_off(const Status& cause) {
  if (!broken_.ok()) {
    return;
  }
  broken_ = cause;
  while (!waiting_.empty()) {
    Barrier& oldest = *waiting_.begin()->second;
    waiting_.erase(waiting_.begin());
    oldest.fail(cause);
  }
  // A child that has no link is told when it speaks.
  for (Child& child : children_) {
    if (peer(child.edge.member).linked() && !std::exchange(child.told, true)) {
      tell_broken(child.edge.member);
    }
  }
  if (!is_root()) {
    tell_broken(parent_);
  }
}

void BarrierTree::tell_broken(int member) {
  send(member, Topic::broken, status_bound(broken_),
       [&](Writer& out) { write_status(out, broken_); });
}

void BarrierTree::note_presence(int member, bool waits) {
  if (is_root()) {
    present_[member] = waits;
    note_arrival(-1);
    return;
  }
  send(parent_, Topic::presence, 3 * max_varint_size, [&](Writer& out) {
    out.varint(released_);
    out.varint(static_cast<std::uint64_t>(member));
    out.fixed(static_cast<std::uint8_t>(waits));
  });
}

void BarrierTree::tell_presence() {
  if (const bool waits = !waiting_.empty(); std::exchange(said_present_, waits) != waits) {
    note_presence(self_, waits);
  }
}

void BarrierTree::tell_missing() {
  for (const Child& child : children_) {
    send(child.edge.member, Topic::missing, max_varint_size + members_bound(missing_),
         [&](Writer& out) {
           out.varint(released_);
           write_members(out, missing_);
         });
  }
}

/// At the root.
std::vector<int> BarrierTree::find_missing() const {
  std::vector<bool> present = present_;
  present[self_] = !waiting_.empty();
  for (const Child& child : children_) {
    present[child.edge.member] =
        child.entered > released_ || (!child.edge.single && present[child.edge.member]);
  }
  std::vector<int> members;
  for (int member = 0; member < group_->size(); ++member) {
    if (!present[member]) {
      members.push_back(member);
    }
  }
  return members;
}

std::vector<NodeId> BarrierTree::missing() const {
  // Members further down speak only at their ticks.
  const bool known = ticks_ > 1 || std::ranges::all_of(children_, [](const Child& each) {
                       return each.edge.single;
                     });
  std::vector<NodeId> nodes;
  for (const int member : is_root() && known ? find_missing() : missing_) {
    if (member != self_ || waiting_.empty()) {
      nodes.push_back(members_.id_at(group_->ranks[member]));
    }
  }
  return nodes;
}

std::vector<NodeId> BarrierTree::awaited() const {
  std::vector<NodeId> nodes = missing();
  return nodes.empty() && !is_root() ? std::vector{members_.id_at(group_->ranks[parent_])} : nodes;
}

void BarrierTree::on_tick() {
  if (!broken_.ok()) {
    return;
  }
  tell_presence();
  if (!is_root()) {
    return;
  }
  std::vector<int> members =
      ticks_ != 0 || since_ || !waiting_.empty() ||
              std::ranges::any_of(children_,
                                  [&](const Child& child) { return child.entered > released_; })
          ? find_missing()
          : std::vector<int>();
  if (members.empty() || std::ssize(members) == group_->size()) {
    since_.reset();
    ticks_ = 0;
    return;
  }
  note_arrival(-1);
  if (++ticks_ > 1 && members != missing_) {
    missing_ = std::move(members);
    tell_missing();
  }
  if (context_.now() >= next_warning_) {
    next_warning_ = context_.now() + stall_warning;
    context_.log()(LogLevel::warning, "barrier has waited {:.0f} s for {}",
                   to_seconds(context_.now() - *since_), to_string(missing()));
  }
}

}  // namespace pushmesh::collective
