#pragma once

#include <cstddef>
#include <deque>
#include <optional>
#include <span>

#include "base/descriptor.h"
#include "base/immovable.h"
#include "pushmesh/queue.h"
#include "transfer/activity.h"

namespace pushmesh {

/// The ends of operations, in order, for an event loop. The engine's lock guards it.
class CompletionQueue : Immovable {
 public:
  static constexpr std::size_t max_unread = std::size_t{1} << 20;

  explicit CompletionQueue(Activity& activity) : activity_(activity) {}

  /// Throws if it is too full to be given another operation. Those that it has are never lost.
  void check_room() const;

  void push(const pushmesh_completion& completion);
  void wake();
  /// The node has closed, so the queue stays ready for good.
  void close();

  [[nodiscard]] bool ready() const { return !completions_.empty() || woken_ || closed_; }

  /// Also uses up a wake().
  std::size_t take(std::span<pushmesh_completion> out);

  /// Readable while ready(). It is made on demand, since keeping it true costs system calls.
  int descriptor();
  [[nodiscard]] bool has_descriptor() const { return signal_.has_value(); }

 private:
  void changed();

  Activity& activity_;
  std::deque<pushmesh_completion> completions_;
  std::optional<Signal> signal_;
  bool raised_ = false;
  bool woken_ = false;
  bool closed_ = false;
};

}  // namespace pushmesh
