#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "engine/peer.h"

namespace pushmesh::exchange {

/// The places that one server has offered for this worker's next pushes; see messages.h.
class Offers {
 public:
  /// A push that is not carried.
  struct Push {
    std::uint64_t key = 0;
    std::uint64_t size = 0;
  };

  struct Offer {
    std::uint64_t id = 0;     ///< 0 for a vacant entry.
    bool exclusive = false;   ///< It holds slots, so it is only for its own keys.
    std::uint32_t after = 0;  ///< The call whose reply brought it, until that call has ended.
    std::vector<std::uint64_t> keys;
    std::vector<Region> regions;
  };

  /// Reads the offer, if any, in the reply to call `after`, which is 0 if that call is forgotten.
  void read(Peer& server, Reader& body, std::uint32_t after);
  void on_call_ended(std::uint32_t call);

  /// Declines an offer, unless it has been used.
  void on_recall(Peer& server, std::uint64_t id);

  /// Uses up the offer that fits `pushes` best, copies its regions, and returns its id, or else 0.
  std::uint64_t take(std::span<const Push> pushes, std::vector<Region>& regions);

  /// After any take(), call note_key() for each push of a request, and then note_request().
  void note_key(Peer& server, std::uint64_t key);
  void note_request() { ++sent_; }

 private:
  static constexpr unsigned bucket_bits = 8;
  static std::size_t bucket(std::uint64_t key) {
    return (key * 0x9e3779b97f4a7c15) >> (64 - bucket_bits);
  }
  static void decline(Peer& server, Offer& offer);
  void trim(Peer& server);

  std::vector<Offer> offers_;
  std::uint64_t sent_ = 0;
  /// For keys by hash, the number of the last request that pushed one. A collision only makes the
  /// worker decline an offer that it could have used.
  std::array<std::uint64_t, 1U << bucket_bits> last_use_{};
};

}  // namespace pushmesh::exchange
