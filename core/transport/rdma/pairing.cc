#include "transport/rdma/pairing.h"

#include <algorithm>
#include <utility>

namespace pushmesh::rdma {
namespace {

using Rails = std::span<const RailAddress>;

/// What speaks for a pair of ports, weakest first.
enum class Evidence : std::uint8_t { incompatible, none, number, subnet, certain };

bool same_subnet(const RailAddress& first, const RailAddress& second) {
  return same_kind(first, second) &&
         same_prefix(first.gid, second.gid, std::max(first.prefix_bits, second.prefix_bits));
}

/// Separate InfiniBand fabrics have the same prefix by default, as all link-local addresses do.
bool on_one_network(const RailAddress& first, const RailAddress& second) {
  return same_subnet(first, second) && !is_link_local(first.gid);
}

std::ptrdiff_t count_neighbours(const RailAddress& rail, Rails others) {
  return std::ranges::count_if(others, [&](const auto& other) { return same_subnet(rail, other); });
}

bool like_numbered(const RailAddress& first, const RailAddress& second) {
  if (first.cards == second.cards) {
    return first.card == second.card;
  }
  // Hosts of two designs, or a container that sees only some cards. A name is weak evidence, and
  // following it needlessly would put all workers with one card on the same card of a server.
  return first.name == second.name && !on_one_network(first, second);
}

Evidence weigh(Rails left, std::size_t row, Rails right, std::size_t column) {
  const RailAddress& first = left[row];
  const RailAddress& second = right[column];
  if (!same_kind(first, second)) {
    return Evidence::incompatible;
  }
  // Two lists that a user wrote give the numbers themselves.
  const bool listed = first.named != 0 && second.named != 0 && left.size() == right.size();
  const bool alike = listed ? row == column : like_numbered(first, second);
  if (!same_subnet(first, second)) {
    return alike ? Evidence::number : Evidence::none;
  }
  if (alike || (on_one_network(first, second) && count_neighbours(first, right) == 1 &&
                count_neighbours(second, left) == 1)) {
    return Evidence::certain;
  }
  return on_one_network(first, second) ? Evidence::subnet : Evidence::none;
}

/// Among equals, a shared prefix is still the better guess.
std::pair<Evidence, bool> merit(Rails left, std::size_t row, Rails right, std::size_t column) {
  return {weigh(left, row, right, column), same_subnet(left[row], right[column])};
}

/// `own` in the result is an index of `chooser`, whose rails are taken from its turn on.
Pairing choose(const RailOffer& chooser, Rails others) {
  const Rails rails = chooser.rails;
  std::pair best(Evidence::incompatible, false);
  for (std::size_t row = 0; row < rails.size(); ++row) {
    for (std::size_t column = 0; column < others.size(); ++column) {
      best = std::max(best, merit(rails, row, others, column));
    }
  }
  // With nothing to go by, the order that a user gave is the best guess.
  const bool in_order = best.first <= Evidence::none && rails.front().named != 0;
  const std::size_t start = in_order ? 0 : chooser.turn;
  Pairing pairing;
  for (std::size_t step = 0; step < rails.size() && pairing.pairs.size() < max_rails; ++step) {
    const std::size_t row = (start + step) % rails.size();
    for (std::size_t column = 0; column < others.size(); ++column) {
      if (merit(rails, row, others, column) == best &&
          std::ranges::count(pairing.pairs, column, &RailPair::peer) == 0) {
        pairing.pairs.push_back({row, column});
        pairing.guessed |= !like_numbered(rails[row], others[column]) &&
                           !on_one_network(rails[row], others[column]);
        break;
      }
    }
  }
  return pairing;
}

}  // namespace

Pairing pair_rails(const RailOffer& own, const RailOffer& peer, Side side) {
  if (std::pair(own.rails.size(), side == Side::acceptor) >
      std::pair(peer.rails.size(), side == Side::dialer)) {
    return choose(own, peer.rails);
  }
  Pairing pairing = choose(peer, own.rails);
  for (RailPair& pair : pairing.pairs) {
    std::swap(pair.own, pair.peer);
  }
  return pairing;
}

}  // namespace pushmesh::rdma
