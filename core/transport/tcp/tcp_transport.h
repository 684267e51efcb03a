#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/descriptor.h"
#include "transport/transport.h"

namespace pushmesh::tcp {

// Non-blocking TCP sockets at numeric addresses.

struct Listener {
  Descriptor socket;
  std::string address;  ///< "host:port", or several with commas between them.
};

Descriptor open_socket(int family);

/// On a port that the system picks.
Listener listen_at(const std::string& host);

/// For more than one host, it listens on every interface.
Listener listen_at_all(const std::vector<std::string>& hosts);

/// The connection is under way when this returns.
Descriptor connect_to(const std::string& address);

/// Sets an option of level IPPROTO_TCP. Returns whether that worked.
bool set_option(int socket, int name, int value);

/// The sockets of any transport whose links start as TCP connections.
class SocketTransport : public Transport {
 public:
  /// Listens at the numeric addresses `hosts`, on a port that the system picks.
  explicit SocketTransport(const std::vector<std::string>& hosts)
      : listener_(listen_at_all(hosts)) {}

  [[nodiscard]] std::string address() const override { return listener_.address; }
  [[nodiscard]] int listener() const override { return listener_.socket.get(); }
  [[nodiscard]] Descriptor connect(const std::string& address) const override {
    return connect_to(address);
  }

 private:
  Listener listener_;
};

/// What tcp_streams=auto means on an interface of this speed, in a process with so many cores.
int streams_for(int megabits, int cores);

std::unique_ptr<Transport> open_transport(const Settings& settings,
                                          const std::vector<std::string>& hosts);
std::vector<std::string> report();

}  // namespace pushmesh::tcp
