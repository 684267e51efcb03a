#include "ops/collective/messages.h"

#include "engine/membership.h"

namespace pushmesh::collective {

void send_grant(Peer& to, const Grant& grant) {
  to.send_soon(Service::collective, Message::grant, 3 * max_varint_size + sizeof(Region),
               [&](Writer& out) {
                 out.varint(grant.ours);
                 out.varint(grant.theirs);
                 out.varint(grant.number);
                 out.fixed(grant.region);
               });
}

Grant read_grant(Peer& from, Reader& in) {
  return {&from, read_ticket(in), read_ticket(in), in.varint(), in.fixed<Region>()};
}

void send_abort(Peer& to, const Abort& abort) {
  const std::size_t bound = 2 * max_varint_size + status_bound(abort.cause);
  to.send(Service::collective, Message::abort, bound, [&](Writer& out) {
    out.varint(abort.sender);
    out.varint(abort.receiver);
    write_status(out, abort.cause);
  });
}

Abort read_abort(Reader& in) {
  Abort abort{read_ticket(in), read_ticket(in), read_status(in)};
  if (abort.cause.ok()) {
    fail_malformed("an abort has no cause");
  }
  return abort;
}

void send_skip(Peer& to, const Group& group, std::string_view name, std::uint64_t joins_ahead,
               std::uint64_t count) {
  const std::size_t bound = 4 * max_varint_size + group.bound() + name.size();
  to.send_soon(Service::collective, Message::announce, bound, [&](Writer& out) {
    write_announcement(out, group, name, CallForm::skip);
    out.varint(joins_ahead);
    out.varint(count);
  });
}

void send_note(Peer& to, Message type, Ticket ticket, Bytes contents) {
  to.send(Service::collective, type, 2 * max_varint_size + contents.size(), [&](Writer& out) {
    out.varint(ticket);
    out.sized(contents);
  });
}

}  // namespace pushmesh::collective
