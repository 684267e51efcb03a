#include "ops/collective/messages.h"

namespace pushmesh::collective {

void send_grant(Channel& to, const Grant& grant, Message type) {
  to.send_soon(Service::collective, type, 3 * max_varint_size + sizeof(Region), [&](Writer& out) {
    out.varint(grant.ours);
    out.varint(grant.theirs);
    out.varint(grant.number);
    out.fixed(grant.region);
  });
}

Grant read_grant(Channel& from, Reader& in) {
  return {&from, read_ticket(in), read_ticket(in), in.varint(), in.fixed<Region>()};
}

void send_abort(Channel& to, const Abort& abort) {
  const Bytes text = as_bytes(abort.cause.message());
  to.send(Service::collective, Message::abort, 7 * max_varint_size + text.size(), [&](Writer& out) {
    out.varint(abort.sender);
    out.varint(abort.receiver);
    out.varint(abort.written);
    out.fixed(static_cast<std::uint8_t>(abort.cause.code()));
    out.varint(static_cast<std::uint8_t>(abort.cause.peer().role));
    out.varint(static_cast<std::uint64_t>(abort.cause.peer().rank) + 1);
    out.sized(text);
  });
}

Abort read_abort(Reader& in) {
  Abort abort{read_ticket(in), read_ticket(in), in.varint()};
  const auto code = static_cast<Code>(in.fixed<std::uint8_t>());
  const NodeId culprit{static_cast<Role>(in.varint(PUSHMESH_ROLE_SERVER)),
                       static_cast<std::int32_t>(in.varint(INT32_MAX)) - 1};
  if (code == Code::ok || code > Code::internal) {
    fail_malformed("an abort has no cause");
  }
  abort.cause = {code, std::string(in.text()), culprit};
  return abort;
}

void send_note(Channel& to, Message type, Ticket ticket, Bytes contents) {
  to.send(Service::collective, type, 2 * max_varint_size + contents.size(), [&](Writer& out) {
    out.varint(ticket);
    out.sized(contents);
  });
}

}  // namespace pushmesh::collective
