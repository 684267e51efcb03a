#include "monitor/responder.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <vector>

#include "base/status.h"
#include "base/threads.h"

namespace pushmesh::monitor {
namespace {

constexpr std::size_t most_callers = 16;
constexpr std::size_t longest_request = 8192;
constexpr Duration call_time = std::chrono::seconds(10);

/// After a failure, such as a lack of descriptors, which may last.
constexpr Duration pause_after_failure = std::chrono::seconds(1);

std::shared_ptr<const std::string> http_response(std::string_view status, std::string_view body) {
  return std::make_shared<const std::string>(
      fmt::format("HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
                  "Content-Length: {}\r\nAllow: GET\r\nConnection: close\r\n\r\n{}",
                  status, body.size(), body));
}

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

Responder::Responder(Descriptor listener, std::function<std::string()> render, Log log)
    : listener_(std::move(listener)),
      render_(std::move(render)),
      log_(log),
      thread_(start_thread("pushmesh-http", [this] { run(); })) {}

Responder::~Responder() {
  stop_.raise();
  thread_.join();
}

void Responder::run() {
  while (!stop_.raised()) {
    try {
      serve();
    } catch (const std::exception& error) {
      log_(LogLevel::error, "cannot serve metrics: {}", error.what());
      callers_.clear();
      stop_.wait(deadline_in(pause_after_failure));
    }
  }
}

void Responder::serve() {
  std::vector<pollfd> entries{{stop_.fd(), POLLIN, 0}, {listener_.get(), POLLIN, 0}};
  for (const Caller& caller : callers_) {
    entries.push_back(
        {caller.socket.get(), static_cast<short>(caller.response ? POLLOUT : POLLIN), 0});
  }
  poll(entries.data(), entries.size(),
       milliseconds_until(callers_.empty() ? never : callers_.front().deadline));
  callers_.remove_if(
      [&](Caller& caller) { return Clock::now() >= caller.deadline || !advance(caller); });
  page_.reset();
  if (entries[1].revents != 0) {
    accept_caller();
  }
}

void Responder::accept_caller() {
  const int fd = accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
  if (fd < 0 && (would_block() || errno == ECONNABORTED)) {
    return;
  }
  callers_.push_back({Descriptor(fd, "cannot accept a connection"), deadline_in(call_time)});
  if (callers_.size() > most_callers) {
    callers_.pop_front();
  }
}

/// Returns false when there is no more to do.
bool Responder::advance(Caller& caller) {
  if (!caller.response) {
    std::array<char, longest_request> bytes{};
    const ssize_t size = recv(caller.socket.get(), bytes.data(), bytes.size(), 0);
    if (size <= 0) {
      return size < 0 && would_block();
    }
    caller.request.append(bytes.data(), static_cast<std::size_t>(size));
    if (caller.request.size() > longest_request) {
      return false;
    }
    if (caller.request.find("\n\r\n") == std::string::npos &&
        caller.request.find("\n\n") == std::string::npos) {
      return true;
    }
    caller.response = respond(caller.request);
  }
  const std::string_view rest = std::string_view(*caller.response).substr(caller.sent);
  const ssize_t size = send(caller.socket.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
  if (size < 0) {
    return would_block();
  }
  caller.sent += static_cast<std::size_t>(size);
  return caller.sent < caller.response->size();
}

std::shared_ptr<const std::string> Responder::respond(std::string_view request) {
  if (!request.starts_with("GET ")) {
    return http_response("405 Method Not Allowed", "Use GET /metrics.\n");
  }
  if (!request.starts_with("GET /metrics ") && !request.starts_with("GET /metrics?")) {
    return http_response("404 Not Found", "Use GET /metrics.\n");
  }
  if (!page_) {
    try {
      page_ = http_response("200 OK", render_());
    } catch (const Error& error) {
      return http_response("503 Service Unavailable", error.what());
    }
  }
  return page_;
}

}  // namespace pushmesh::monitor
