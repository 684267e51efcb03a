#include "cluster/keys.h"

#include <fmt/core.h>
#include <poll.h>
#include <sodium.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>

#include "base/status.h"

namespace pushmesh::control {

Digest derive(const Digest& key, std::string_view purpose, std::string_view subject) {
  return sign(key, as_bytes(fmt::format("pushmesh {}:{}", purpose, subject)));
}

KeyPair key_pair(const Digest& seed) {
  static_assert(sizeof(Digest) == crypto_box_SEEDBYTES);
  KeyPair pair;
  crypto_box_seed_keypair(pair.public_key.data(), pair.secret_key.data(), seed.data());
  return pair;
}

std::optional<CurveKeys> curve_keys(std::string_view token) {
  if (token.empty()) {
    return std::nullopt;
  }
  const Digest key = derive_key(token);
  return CurveKeys{key_pair(derive(key, "curve", "scheduler")),
                   key_pair(derive(key, "curve", "node"))};
}

std::uint64_t to_id(const Digest& digest) {
  std::uint64_t id = 0;
  std::memcpy(&id, digest.data(), sizeof id);
  return std::max<std::uint64_t>(id, 1);
}

// The bytes are those of ZMTP 3.0 and CurveZMQ: ZeroMQ's RFCs 23 and 26.

namespace {

using namespace std::string_view_literals;

constexpr Duration probe_time = std::chrono::seconds(2);

constexpr std::size_t greeting_size = 64;
/// The signature and the major version, which a server answers with its whole greeting.
constexpr std::string_view greeting_start = "\xff\0\0\0\0\0\0\0\0\x7f\x03"sv;
constexpr std::size_t mechanism_offset = 12;

std::string greeting_for(std::string_view mechanism) {
  std::string greeting(greeting_size, '\0');
  greeting.replace(0, greeting_start.size(), greeting_start);
  return greeting.replace(mechanism_offset, mechanism.size(), mechanism);
}

/// A command that only the holder of the secret half of `server` can open.
std::string curve_hello(const Digest& server) {
  constexpr std::string_view head =
      "\x04\xc8\x05HELLO\x01\0"sv;  // A command of 200 bytes; version.
  constexpr std::string_view nonce = "CurveZMQHELLO---\0\0\0\0\0\0\0\x01"sv;
  constexpr std::size_t padding = 72;
  constexpr std::size_t short_nonce = 8;

  const KeyPair own = key_pair(random_digest());
  const std::array<unsigned char, 64> zeros{};
  std::array<unsigned char, zeros.size() + crypto_box_MACBYTES> box{};
  if (crypto_box_easy(box.data(), zeros.data(), zeros.size(),
                      reinterpret_cast<const unsigned char*>(nonce.data()), server.data(),
                      own.secret_key.data()) != 0) {
    fail(Code::internal, "libsodium refuses the scheduler's key");
  }
  return std::string(head)
      .append(padding, '\0')
      .append(own.public_key.begin(), own.public_key.end())
      .append(nonce.substr(nonce.size() - short_nonce))
      .append(box.begin(), box.end());
}

/// A connection whose calls all give up at one deadline.
class Probe {
 public:
  Probe(const HostPort& target, const Signal* stop)
      : stop_(stop), socket_(start_connecting(target)) {}

  bool connected() { return ready(POLLOUT) && connect_error(socket_.get()) == 0; }

  bool send(std::string_view bytes) {
    return ready(POLLOUT) &&
           ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
  }

  /// Fewer than `size` bytes if the peer hangs up in good order; nothing if anything else happens.
  std::optional<std::string> receive(std::size_t size) {
    std::string bytes(size, '\0');
    for (std::size_t done = 0; done < size;) {
      const ssize_t count =
          ready(POLLIN) ? recv(socket_.get(), bytes.data() + done, size - done, 0) : -1;
      if (count <= 0) {
        return count == 0 ? std::optional(bytes.substr(0, done)) : std::nullopt;
      }
      done += static_cast<std::size_t>(count);
    }
    return bytes;
  }

 private:
  bool ready(short event) {
    std::array entries{pollfd{socket_.get(), event, 0},
                       pollfd{stop_ != nullptr ? stop_->fd() : -1, POLLIN, 0}};
    return socket_ && poll(entries.data(), entries.size(), milliseconds_until(deadline_)) > 0 &&
           entries[1].revents == 0;
  }

  const Signal* stop_;
  Time deadline_ = deadline_in(probe_time);
  Descriptor socket_;
};

}  // namespace

std::string probe_token(const HostPort& scheduler, const std::optional<CurveKeys>& keys,
                        const Signal* stop) {
  Probe probe(scheduler, stop);
  const auto theirs =
      probe.connected() && probe.send(greeting_start) ? probe.receive(greeting_size) : std::nullopt;
  if (!theirs || theirs->size() != greeting_size || theirs->front() != greeting_start.front()) {
    return {};
  }
  const std::string_view mechanism = std::string_view(*theirs).substr(mechanism_offset);
  const bool secured = mechanism.starts_with("CURVE\0"sv);
  // Even where the mechanisms differ, so that the scheduler can log that.
  const bool greeted =
      probe.send(greeting_for(keys ? "CURVE" : "NULL").substr(greeting_start.size()));
  if (!keys) {
    return secured ? "it has no token, but the job has one" : "";
  }
  if (mechanism.starts_with("NULL\0"sv)) {
    return "it has a token, but the scheduler has none (insecure is set there)";
  }
  const bool refused = secured && greeted && probe.send(curve_hello(keys->scheduler.public_key)) &&
                       probe.receive(1) == "";
  return refused ? "its token differs from the job's" : "";
}

}  // namespace pushmesh::control
