// Non-blocking TCP sockets at numeric addresses.
#pragma once

#include <string>
#include <vector>

#include "base/descriptor.h"

namespace pushmesh::tcp {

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

}  // namespace pushmesh::tcp
