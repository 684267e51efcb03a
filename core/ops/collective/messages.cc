#include "ops/collective/messages.h"

#include "engine/membership.h"

namespace pushmesh::collective {

void send_grant(Peer& to, const Grant& grant) {
  to.send_soon(Service::collective, grant.type, 3 * max_varint_size + sizeof(Region),
               [&](Writer& out) {
                 out.varint(grant.ours);
                 out.varint(grant.theirs);
                 out.varint(grant.number);
                 if (grant.type == Message::grant) {
                   out.fixed(grant.region);
                 } else if (grant.type == Message::announce) {
                   out.varint(grant.announcement);
                   out.varint(grant.region.size);
                 }
               });
}

Grant read_grant(Peer& from, Message type, Reader& in) {
  Grant grant{&from, type, read_ticket(in), read_ticket(in), in.varint()};
  if (type == Message::grant) {
    grant.region = in.fixed<Region>();
  } else if (type == Message::announce) {
    grant.announcement = in.varint();
    grant.region.size = in.varint();
  }
  return grant;
}

void send_abort(Peer& to, const Abort& abort, Message type) {
  const std::size_t bound = 2 * max_varint_size + status_bound(abort.cause);
  to.send(Service::collective, type, bound, [&](Writer& out) {
    out.varint(abort.sender);
    out.varint(abort.receiver);
    write_status(out, abort.cause);
  });
}

Abort read_abort(Reader& in) { return {read_ticket(in), read_ticket(in), read_cause(in)}; }

Status read_cause(Reader& in) {
  Status cause = read_status(in);
  if (cause.ok()) {
    fail_malformed("a failure has no cause");
  }
  return cause;
}

void write_members(Writer& out, std::span<const int> list) {
  out.varint(list.size());
  for (const int member : list) {
    out.varint(static_cast<std::uint64_t>(member));
  }
}

std::vector<int> read_members(Reader& in, int members) {
  std::vector<int> list(in.varint(static_cast<std::uint64_t>(members)));
  for (int& member : list) {
    member = static_cast<int>(in.varint(static_cast<std::uint64_t>(members) - 1));
  }
  return list;
}

}  // namespace pushmesh::collective
