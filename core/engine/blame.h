// Who is to blame when one loss leads to others. Survivors abort, regroup and close because of a
// loss, and a peer may hear of that before it sees the loss itself. So they pass the loss on.
#pragma once

#include <cstddef>
#include <string_view>

#include "base/clock.h"
#include "base/status.h"
#include "wire/codec.h"

namespace pushmesh {

/// The first peer_lost that this node's application has been given, until it has got over that.
class FirstLoss {
 public:
  /// How long a node may still work, to save its state for one, and then blame the loss.
  static constexpr Duration grace = std::chrono::seconds(30);

  /// Ok if there is none.
  [[nodiscard]] const Status& cause() const { return cause_; }

  /// Ignores all but the loss of a worker or a server other than `self`.
  void note(const Status& failure, NodeId self, Time now) noexcept;
  void note_success(Time began) {
    if (!cause_.ok() && began >= since_) {
      gone_on_ = true;
      if (began - since_ >= grace) {
        clear();
      }
    }
  }
  [[gnu::noinline]] void clear() { cause_ = {}; }

 private:
  Status cause_;
  Time since_;
  bool gone_on_ = false;  ///< A later operation has succeeded, so the next loss is no consequence.
};

/// "`loss`; `node` `deed`", which blames the node that `loss` blames.
Status consequence_of(const Status& loss, std::string_view node, std::string_view deed);

/// A status in a message: its code (u8), and unless that is 0, the culprit's role and rank + 1
/// (varints) and the text (sized).
void write_status(Writer& out, const Status& status);
std::size_t status_bound(const Status& status);
Status read_status(Reader& in);

/// Reads the FirstLoss::cause() of `sender`. One that blames `self` is turned on the sender, since
/// a node never takes itself for lost.
Status read_loss(Reader& in, NodeId sender, NodeId self);

}  // namespace pushmesh
