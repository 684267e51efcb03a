#include "ops/store/loss_agreement.h"

#include <utility>

namespace pushmesh::store {

LossAgreement::LossAgreement(Rpc& client) : client_(client) {
  for (std::int32_t server = 0; server < client.peers(); ++server) {
    on_newcomer(server);
  }
}

void LossAgreement::on_newcomer(std::int32_t server) {
  const std::uint32_t arrival = client_.context().members().member({Role::server, server}).arrival;
  if (arrival > generation_) {
    generation_ = arrival;
    newest_ = server;
    due_ = true;
    awaited_ = 0;
  }
}

bool LossAgreement::begin() {
  if (awaited_ == 0) {
    lost_.clear();
    complete_ = false;
    tell_all(Kind::survey, encode(2 * max_varint_size, [&](Writer& out) {
               out.varint(generation_);
               out.varint(static_cast<std::uint64_t>(newest_));
             }));
    awaited_ = client_.peers();
  }
  return false;
}

void LossAgreement::on_losses(Reader in) {
  if (in.varint() != generation_ || awaited_ == 0) {
    return;
  }
  complete_ = in.varint(1) != 0 || complete_;
  for (Listing& table : read_listings(in)) {
    Listing& known = lost_.try_emplace(table.name, table).first->second;
    known.left.merge(table.left);
    if (!is_declared(known.declaration)) {
      known.declaration = table.declaration;
    }
  }
  if (--awaited_ == 0) {
    std::vector<Listing> tables;
    for (auto& [name, table] : std::exchange(lost_, {})) {
      tables.push_back(std::move(table));
    }
    tell_all(Kind::settle, encode_listings({generation_, complete_ ? 1U : 0U}, tables));
    due_ = false;
  }
}

void LossAgreement::tell_all(Kind kind, Bytes payload) {
  for (std::int32_t server = 0; server < client_.peers(); ++server) {
    client_.send_or_disconnect(server, {.kind = kind}, payload);
  }
}

}  // namespace pushmesh::store
