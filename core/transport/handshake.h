#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "transport/connector.h"
#include "transport/transport.h"
#include "wire/secrets.h"

namespace pushmesh {

/// Every message of a handshake has this one size, so that no stranger's number is ever believed.
/// `magic` and `version` must stay where they are in all releases.
struct Greeting {
  static constexpr std::uint64_t our_magic = 0x6873656d68737570;  // "pushmesh"

  enum class Step : std::uint32_t {
    none,
    hello,
    challenge,
    proof,
    welcome,
    // The acceptor's refusals.
    wrong_version,
    wrong_job,
    wrong_node,
    wrong_user,
    wrong_token,
    not_now,  ///< The dialer is to try again.
  };

  /// An Identity, without padding.
  struct WireIdentity {
    std::uint64_t job = 0;
    std::uint64_t incarnation = 0;
    std::uint32_t role = 0;
    std::int32_t rank = 0;

    friend bool operator==(const WireIdentity&, const WireIdentity&) = default;
  };

  std::uint64_t magic = our_magic;
  std::uint32_t version = protocol_version;
  Step step = Step::none;
  /// Optional abilities. This version defines none, and ignores those of later ones.
  std::uint64_t features = 0;
  WireIdentity from;
  WireIdentity to;
  Digest digest{};  ///< A nonce in the first two messages, and a proof in the last two.
};

/// Takes a new connection through mutual authentication and its transport's setup, without ever
/// blocking. The dialer proves itself first, so that a stranger who connects gets nothing to guess
/// the token from.
class Handshake {
 public:
  enum class Stage : std::uint8_t { stranger, introduced, proven };

  static Handshake dial(const Transport& transport, Descriptor socket, const Digest& key,
                        const Identity& self, const Identity& peer);
  static Handshake accept(const Transport& transport, Descriptor socket, const Digest& key,
                          const Identity& self);

  /// Null means: call again when socket() is readable. Before the peer is proven, throws mismatch
  /// if either side refuses the other for good, and peer_lost if the peer just hangs up or
  /// defers. An acceptor defers a dialer that has the token if it has a `welcomes` that says no.
  std::unique_ptr<Link> advance(const Connector::Expects& welcomes = {});

  [[nodiscard]] int socket() const { return socket_.get(); }
  [[nodiscard]] Time retry_at() const { return setup_ ? setup_->retry_at() : never; }
  [[nodiscard]] Stage stage() const { return stage_; }
  [[nodiscard]] Identity peer() const;

 private:
  using Step = Greeting::Step;

  Handshake(const Transport& transport, Descriptor socket, const Digest& key, const Identity& self,
            Side side);

  bool receive();
  void answer_dialer(const Connector::Expects& welcomes);
  void answer_acceptor();
  void check_hello() const;
  void expect(Step step) const;
  [[nodiscard]] Greeting compose(Step step, const Digest& digest) const;
  [[nodiscard]] Digest proof(Step step) const;
  void send(const Greeting& greeting) const;
  [[noreturn]] void refuse(Step reason) const;

  const Transport* transport_;
  Descriptor socket_;
  Digest key_;
  Side side_;
  Stage stage_ = Stage::stranger;
  Greeting::WireIdentity self_;
  Greeting::WireIdentity peer_;
  Greeting hello_;
  Greeting challenge_;
  Greeting incoming_;
  std::size_t received_ = 0;
  std::unique_ptr<LinkSetup> setup_;
};

}  // namespace pushmesh
