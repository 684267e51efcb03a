#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "ops/exchange/request.h"

namespace pushmesh::exchange {

/// One worker's requests that have not been delivered, in the order in which they will be.
class Inbox {
 public:
  void add(Request& request) {
    if (requests_.empty() || precedes(requests_.back(), &request)) {
      requests_.push_back(&request);
    } else {
      requests_.insert(std::ranges::upper_bound(requests_, &request, precedes), &request);
    }
  }

  /// It is not there if add() ran out of memory.
  void remove(Request& request) {
    if (const auto found = std::ranges::find(requests_, &request); found != requests_.end()) {
      requests_.erase(found);
    }
  }

  /// The first request with `tag` that may be delivered now, or null. On the way it calls
  /// `awaited(request)` for each that heads its priority but is still arriving.
  template <typename Awaited>
  Request* choose(std::optional<std::uint64_t> tag, const Awaited& awaited) const {
    const Request* head = nullptr;
    for (Request* request : requests_) {
      if ((tag && request->info.tag != *tag) ||
          (head != nullptr && head->info.priority == request->info.priority)) {
        continue;
      }
      if (request->stage == Request::Stage::ready) {
        return request;
      }
      head = request;
      awaited(*request);
    }
    return nullptr;
  }

  [[nodiscard]] const std::vector<Request*>& requests() const { return requests_; }

 private:
  std::vector<Request*> requests_;
};

}  // namespace pushmesh::exchange
