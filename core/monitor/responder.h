#pragma once

#include <functional>
#include <list>
#include <memory>
#include <string>
#include <thread>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/immovable.h"
#include "base/log.h"

namespace pushmesh::monitor {

/// Answers HTTP's GET /metrics, and nothing else, on a thread of its own. Connections, their input
/// and their time are all bounded, and one that stalls holds up no other. It is our own because
/// prometheus-cpp or libmicrohttpd would bring a web server or a TLS library into every install.
class Responder : Immovable {
 public:
  /// `listener` does not block. `render` gives the page, and may take a while.
  Responder(Descriptor listener, std::function<std::string()> render, Log log);
  ~Responder();

 private:
  struct Caller {
    Descriptor socket;
    Time deadline;
    std::string request;
    std::shared_ptr<const std::string> response;
    std::size_t sent = 0;
  };

  void run();
  void serve();
  void accept_caller();
  bool advance(Caller& caller);
  std::shared_ptr<const std::string> respond(std::string_view request);

  Descriptor listener_;
  std::function<std::string()> render_;
  Log log_;
  Signal stop_;
  std::list<Caller> callers_;                ///< Oldest first.
  std::shared_ptr<const std::string> page_;  ///< Shared by the requests that are ready together.
  std::thread thread_;
};

}  // namespace pushmesh::monitor
