// The acceptor offers a number of streams, with a port and a secret for them, and the dialer
// answers with its choice. For one stream, that is all.
//
// Otherwise the dialer has first connected that often and sent the secret on each connection. The
// acceptor is woken only by the first socket, so the dialer repeats its choice until the acceptor
// answers that it has found them all.
#include "transport/tcp/setup.h"

#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <list>
#include <utility>

#include "base/network.h"
#include "transport/tcp/links.h"
#include "transport/tcp/tcp_transport.h"

namespace pushmesh::tcp {
namespace {

constexpr Duration retry_interval = std::chrono::milliseconds(1);

std::unique_ptr<Link> finish(const Striping& striping, Descriptor& first,
                             std::vector<Descriptor> stripes) {
  if (stripes.empty()) {
    return make_link(std::move(first));
  }
  return make_striped_link(std::move(first), std::move(stripes), striping.io_threads,
                           striping.patience);
}

class DialerSetup final : public LinkSetup {
 public:
  explicit DialerSetup(const Striping& striping) : striping_(striping) {}

  std::unique_ptr<Link> advance(Descriptor& socket) override {
    const StreamNote* note = reader_.receive(socket.get());
    if (note != nullptr && stripes_.empty()) {
      set_option(socket.get(), TCP_NODELAY, 1);
      const auto streams = std::min(note->streams, static_cast<std::uint64_t>(striping_.streams));
      if (streams <= 1) {
        send_note(socket.get(), StreamNote{.streams = 1});
        return finish(striping_, socket, {});
      }
      connect(*note, streams);
    } else if (note != nullptr && note->streams == stripes_.size()) {
      return finish(striping_, socket, std::move(stripes_));
    } else if (note != nullptr) {
      asked_ = false;
    } else if (!stripes_.empty() && !asked_ && introduce()) {
      send_note(socket.get(), StreamNote{.streams = stripes_.size()});
      asked_ = true;
    }
    return nullptr;
  }

  [[nodiscard]] Time retry_at() const override {
    return stripes_.empty() || asked_ ? never : deadline_in(retry_interval);
  }

 private:
  void connect(const StreamNote& offer, std::uint64_t streams) {
    address_.assign(offer.address.begin(), std::ranges::find(offer.address, '\0'));
    secret_ = offer.secret;
    while (stripes_.size() < streams) {
      stripes_.push_back(connect_to(address_));
    }
  }

  /// Returns whether the secret has gone out on every stripe.
  bool introduce() {
    for (; introduced_ < stripes_.size(); ++introduced_) {
      if (send(stripes_[introduced_].get(), &secret_, sizeof secret_, MSG_NOSIGNAL) < 0) {
        const int cause = errno;
        if (cause == EAGAIN) {
          return false;
        }
        fail_system(fmt::format("cannot open further streams (tcp_streams) to {}", address_),
                    cause);
      }
    }
    return true;
  }

  const Striping& striping_;
  NoteReader<StreamNote> reader_;
  std::string address_;
  Digest secret_{};
  std::vector<Descriptor> stripes_;
  std::size_t introduced_ = 0;
  bool asked_ = false;
};

class AcceptorSetup final : public LinkSetup {
 public:
  explicit AcceptorSetup(const Striping& striping) : striping_(striping) {}

  std::unique_ptr<Link> advance(Descriptor& socket) override {
    if (!std::exchange(offered_, true)) {
      offer(socket.get());
    }
    const StreamNote* choice = reader_.receive(socket.get());
    if (choice == nullptr) {
      return nullptr;
    }
    if (choice->streams == 1) {
      return finish(striping_, socket, {});
    }
    if (choice->streams == 0 || choice->streams > static_cast<std::uint64_t>(striping_.streams)) {
      fail_malformed("it chose more streams than were offered");
    }
    while (stripes_.size() < choice->streams && admit()) {
    }
    send_note(socket.get(), StreamNote{.streams = stripes_.size()});
    return stripes_.size() == choice->streams ? finish(striping_, socket, std::move(stripes_))
                                              : nullptr;
  }

 private:
  /// Connections that have yet to show the secret. Beyond so many, the oldest is dropped.
  static constexpr std::size_t most_callers = 4 * std::size_t{max_tcp_streams};

  struct Caller {
    Descriptor socket;
    NoteReader<Digest> reader;
  };

  void offer(int socket) {
    StreamNote note{.streams = static_cast<std::uint64_t>(striping_.streams)};
    if (striping_.streams > 1) {
      listener_ = listen_at(local_host(socket));  // Where this dialer is known to get through.
      note.secret = secret_ = random_digest();
      listener_.address.copy(note.address.data(), note.address.size());
    }
    set_option(socket, TCP_NODELAY, 1);
    send_note(socket, note);
  }

  /// Finds one more stripe, if one has come.
  bool admit() {
    for (std::size_t count = 0; count < max_tcp_streams; ++count) {
      const int fd =
          accept4(listener_.socket.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
      if (fd < 0 && (errno == EAGAIN || errno == ECONNABORTED)) {
        break;
      }
      callers_.push_back({Descriptor(fd, "cannot accept a further stream"), {}});
    }
    for (auto caller = callers_.begin(); caller != callers_.end();) {
      const Digest* shown = nullptr;
      const bool there =
          attempt([&] { shown = caller->reader.receive(caller->socket.get()); }).ok();
      if (shown != nullptr && same_digest(*shown, secret_)) {
        stripes_.push_back(std::move(caller->socket));
        callers_.erase(caller);
        return true;
      }
      const bool undecided = there && shown == nullptr && callers_.size() <= most_callers;
      caller = undecided ? std::next(caller) : callers_.erase(caller);
    }
    return false;
  }

  const Striping& striping_;
  NoteReader<StreamNote> reader_;
  Listener listener_;
  Digest secret_{};
  std::list<Caller> callers_;
  std::vector<Descriptor> stripes_;
  bool offered_ = false;
};

}  // namespace

std::unique_ptr<LinkSetup> make_setup(const Striping& striping, Side side) {
  if (side == Side::dialer) {
    return std::make_unique<DialerSetup>(striping);
  }
  return std::make_unique<AcceptorSetup>(striping);
}

}  // namespace pushmesh::tcp
