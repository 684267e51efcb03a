#include "transport/connect_attempt.h"

#include <poll.h>

#include <algorithm>
#include <cerrno>

#include "base/network.h"
#include "base/text.h"

namespace pushmesh {
namespace {

constexpr Duration longest_redial_pause = std::chrono::milliseconds(500);

/// A peer that has yet to get its roster takes connections, but does not answer them.
constexpr Duration answer_head_start = std::chrono::seconds(5);

/// For an address other than the first to connect. A dead peer must not hide behind a silent one.
constexpr Duration fallback_connect_time = std::chrono::milliseconds(3500);

}  // namespace

ConnectAttempt::ConnectAttempt(const Parties& parties, const std::vector<std::string>& addresses,
                               Duration head_start)
    : parties_(parties) {
  for (const std::string& address : addresses) {
    const bool first = attempts_.empty();
    attempts_.push_back({address, first, first ? Time::min() : deadline_in(head_start)});
  }
}

std::unique_ptr<Link> ConnectAttempt::run(Time deadline, const Signal& stop) {
  while (!attempts_.empty()) {
    const std::vector<bool> ready = wait(deadline, stop);
    auto is_ready = ready.begin();
    for (auto attempt = attempts_.begin(); attempt != attempts_.end(); ++is_ready) {
      try {
        if (auto link = *is_ready ? advance(*attempt) : nullptr) {
          diverted_ = !attempt->first;
          return link;
        }
        if (Clock::now() >= attempt->expiry) {
          fail(Code::unavailable, "no answer from {}", attempt->address);
        }
      } catch (const Error& error) {
        if (proven_) {
          throw;
        }
        note_failure(*attempt, error.status());
        attempt = attempts_.erase(attempt);
        continue;
      }
      if (attempt->handshake && attempt->handshake->stage() != Handshake::Stage::stranger) {
        attempts_.erase(std::next(attempt), attempts_.end());
        attempts_.erase(attempts_.begin(), attempt);
        break;
      }
      ++attempt;
    }
    if (!attempts_.empty() && Clock::now() >= deadline) {
      append_item(reasons_, fmt::format("no answer from {} in time", attempts_.front().address));
      throw Error({Code::timeout, reasons_});
    }
  }
  throw Error({code_, reasons_});
}

std::unique_ptr<Link> ConnectAttempt::advance(Attempt& attempt) {
  try {
    return step(attempt);
  } catch (const Error& error) {
    proven_ = attempt.handshake && attempt.handshake->stage() == Handshake::Stage::proven;
    // A crowded listener hangs up on real peers too. A dead one refuses the next connection.
    if (proven_ || error.status().code() != Code::peer_lost) {
      throw;
    }
  }
  attempt.handshake.reset();
  attempt.due = deadline_in(attempt.pause);
  attempt.pause = std::min(2 * attempt.pause, longest_redial_pause);
  return nullptr;
}

std::unique_ptr<Link> ConnectAttempt::step(Attempt& attempt) {
  attempt.due = never;
  if (attempt.handshake) {
    auto link = attempt.handshake->advance();
    attempt.due = link ? never : attempt.handshake->retry_at();
    return link;
  }
  if (!attempt.socket) {
    others_started_ |= !attempt.first;
    attempt.socket = parties_.transport.connect(attempt.address);
    if (!attempt.socket) {
      fail(Code::peer_lost, "it is too busy");
    }
    attempt.expiry = attempt.first ? never : deadline_in(fallback_connect_time);
    return nullptr;
  }
  attempt.expiry = never;
  if (const int cause = connect_error(attempt.socket.get()); cause != 0 && cause != ECONNRESET) {
    fail_system(fmt::format("cannot connect to {}", attempt.address), cause);
  }
  if (attempt.first && !std::exchange(first_connected_, true)) {
    start_others(deadline_in(answer_head_start));
  }
  attempt.handshake = Handshake::dial(parties_.transport, std::move(attempt.socket), parties_.key,
                                      parties_.self, parties_.peer);
  return nullptr;
}

void ConnectAttempt::note_failure(const Attempt& attempt, const Status& why) {
  append_item(reasons_, why.message());
  if (attempt.first) {
    code_ = why.code();
    start_others(Time::min());
  }
}

void ConnectAttempt::start_others(Time when) {
  for (Attempt& attempt : attempts_) {
    if (!attempt.first && !others_started_) {
      attempt.due = when;
    }
  }
}

/// Returns which attempts can go on.
std::vector<bool> ConnectAttempt::wait(Time deadline, const Signal& stop) const {
  std::vector<pollfd> watched;
  for (const Attempt& attempt : attempts_) {
    watched.push_back(attempt.handshake ? pollfd{attempt.handshake->socket(), POLLIN, 0}
                                        : pollfd{attempt.socket.get(), POLLOUT, 0});
    deadline = std::min({deadline, attempt.due, attempt.expiry});
  }
  watched.push_back({stop.fd(), POLLIN, 0});
  const int timeout = milliseconds_until(std::max(deadline, Clock::now()));
  if (poll(watched.data(), watched.size(), timeout) < 0 && errno != EINTR) {
    fail_system("cannot wait for a connection", errno);
  }
  if (watched.back().revents != 0) {
    fail(Code::closed, "the node was closed while it connected to {}",
         to_string(parties_.peer.node));
  }
  std::vector<bool> ready;
  for (const Attempt& attempt : attempts_) {
    ready.push_back(watched[ready.size()].revents != 0 || Clock::now() >= attempt.due);
  }
  return ready;
}

}  // namespace pushmesh
