// The part of Collectives that gives servers their shares of a sum.
#include <algorithm>
#include <map>

#include "ops/collective/collectives.h"

namespace pushmesh::collective {

/// A server that shares a host with workers would add load to that host's link, and no capacity.
/// One that has been lost is passed over only once the application has said that it expects losses.
Bytes Collectives::server_weights() {
  const Roster& roster = context_.roster();
  if (server_weights_.empty()) {
    const auto servers = std::span(roster.members).last(static_cast<std::size_t>(roster.servers));
    std::map<std::pair<std::uint64_t, std::uint64_t>, int> sharers;
    for (const Member& server : servers) {
      ++sharers[{server.placement.host, server.placement.card}];
    }
    const bool forgiving = roster.elastic || members_.epoch() > 1;
    const std::uint64_t own_host = members_.member(context_.self()).placement.host;
    std::vector<std::byte> weights;
    for (const Member& server : servers) {
      const Placement& place = server.placement;
      const bool barred =
          (own_host != 0 && place.host == own_host) ||
          (!members_.serves(server.id.rank) && (forgiving || context_.peer(server.id).draining()));
      const int weight = Agreement::card_weight * std::min(place.cards, INT8_MAX) /
                         (place.host == 0 ? 1 : sharers[{place.host, place.card}]);
      weights.push_back(static_cast<std::byte>(barred ? 0 : std::clamp(weight, 1, INT8_MAX)));
    }
    server_weights_ = std::move(weights);
  }
  return server_weights_;
}

bool Collectives::busy_with(const Peer& peer) const {
  if (peer.id().role == Role::worker) {
    return idle_reduces_.size() != reduces_.size();
  }
  return std::ranges::any_of(ops_.values(),
                             [&](const GroupOp* op) { return op->counts_on(peer.id().rank); });
}

void Collectives::dispatch(const Group& group, const Summary& total,
                           std::span<const std::int32_t> servers, Ticket ticket) {
  for (const std::int32_t rank : servers) {
    context_.peer({Role::server, rank})
        .send_soon(Service::collective, Message::dispatch,
                   5 * max_varint_size + group.runs.size() + total.bound(), [&](Writer& out) {
                     out.varint(members_.epoch());
                     out.varint(members_.last_arrival());
                     out.varint(ticket);
                     out.fixed(group.id);
                     out.sized(group.runs);
                     total.write(out);
                   });
  }
}

void Collectives::on_dispatch(std::int32_t from, Reader& body) {
  Reader whole = body;
  const auto epoch = static_cast<std::uint32_t>(body.varint(UINT32_MAX));
  const std::uint64_t last_arrival = body.varint();
  if (last_arrival > members_.arrivals()) {
    if (early_dispatches_.size() >= max_pending) {
      fail_malformed("too many sums are for workers that have yet to join");
    }
    const Bytes message = whole.raw(whole.left());
    early_dispatches_.emplace_back(from, std::vector(message.begin(), message.end()));
    return;
  }
  const ServerReduce::Dispatcher dispatcher{from, read_ticket(body)};
  const auto id = body.fixed<std::uint64_t>();
  const auto group = Group::read(body.sized(), id, context_.roster().workers);
  Summary total;
  total.read(body, group->size());
  if (!agreement_.read(*group, total).ok() || !total.has(Summary::planned)) {
    fail_malformed("a server was sent calls that disagree");
  }
  if (context_.closed()) {
    return;  // The workers will see it leave.
  }
  for (const Entry& entry : agreement_.entries) {
    if (entry.ticket != 0 &&
        members_.member({Role::worker, group->ranks[entry.member]}).arrival > last_arrival) {
      return;  // A party has been replaced since, and the others will see that it is gone.
    }
  }
  if (idle_reduces_.empty()) {
    if (idle_reduces_.capacity() <= reduces_.size()) {
      idle_reduces_.reserve(2 * reduces_.size() + 1);
    }
    take_back(*reduces_.emplace_back(std::make_unique<ServerReduce>(*this)));
  }
  ServerReduce& share = *idle_reduces_.back();
  idle_reduces_.pop_back();
  share.start(agreement_, total, epoch, dispatcher);
}

void Collectives::retry_dispatches() {
  for (const auto& early : std::exchange(early_dispatches_, {})) {
    // Its sender may have gone by now, so a bad one costs no link.
    attempt([&] {
      Reader body(early.second);
      on_dispatch(early.first, body);
    });
  }
}

void ServerReduce::on_removed() noexcept { collectives_.take_back(*this); }

}  // namespace pushmesh::collective
