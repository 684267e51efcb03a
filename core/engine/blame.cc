#include "engine/blame.h"

#include <cstdint>
#include <string>

#include "base/text.h"

namespace pushmesh {

void FirstLoss::note(const Status& failure, NodeId self, Time now) noexcept {
  const NodeId culprit = failure.peer();
  if ((cause_.ok() || gone_on_) && failure.code() == Code::peer_lost && culprit != self &&
      (culprit.role == Role::worker || culprit.role == Role::server)) {
    cause_ = failure;
    since_ = now;
    gone_on_ = false;
  }
}

Status consequence_of(const Status& loss, std::string_view node, std::string_view deed) {
  // A loss may be passed along a chain of nodes, and each adds to its end.
  constexpr std::size_t longest = 1024;
  return {Code::peer_lost, fmt::format("{}; {} {}", clip(loss.message(), longest), node, deed),
          loss.peer()};
}

void write_status(Writer& out, const Status& status) {
  out.fixed(static_cast<std::uint8_t>(status.code()));
  if (!status.ok()) {
    out.varint(static_cast<std::uint8_t>(status.peer().role));
    out.varint(static_cast<std::uint64_t>(status.peer().rank) + 1);
    out.sized(as_bytes(status.message()));
  }
}

std::size_t status_bound(const Status& status) {
  return 4 * max_varint_size + std::string_view(status.message()).size();
}

Status read_status(Reader& in) {
  const auto code = static_cast<Code>(in.fixed<std::uint8_t>());
  if (code == Code::ok) {
    return {};
  }
  if (code > Code::internal) {
    fail_malformed("a status has an unknown code");
  }
  const NodeId culprit{static_cast<Role>(in.varint(PUSHMESH_ROLE_SERVER)),
                       static_cast<std::int32_t>(in.varint(INT32_MAX)) - 1};
  return {code, std::string(in.text()), culprit};
}

Status read_loss(Reader& in, NodeId sender, NodeId self) {
  Status loss = read_status(in);
  if (!loss.ok() && loss.code() != Code::peer_lost) {
    fail_malformed("what was passed on as a loss is none");
  }
  if (loss.peer() == self) {
    return {Code::peer_lost, loss.message(), sender};
  }
  return loss;
}

}  // namespace pushmesh
