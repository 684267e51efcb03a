#include "ops/store/loss_agreement.h"

#include <utility>

namespace pushmesh::store {

void write_stated_declaration(Writer& out, const Declaration& declaration) {
  write_declaration(out, declaration);
  out.fixed(declaration.stated);
  out.fixed(declaration.stated_flags);
  out.varint(declaration.copies);
}

Declaration read_stated_declaration(Reader& in) {
  Declaration declaration = read_declaration(in);
  declaration.stated = in.fixed<std::uint32_t>();
  declaration.stated_flags = in.fixed<std::uint32_t>();
  declaration.copies = in.varint();
  return checked(declaration);
}

std::vector<std::byte> encode_listings(std::initializer_list<std::uint64_t> header,
                                       const std::vector<Listing>& tables) {
  std::size_t bound = (header.size() + 1) * max_varint_size;
  for (const Listing& table : tables) {
    bound += table.name.size() + stated_declaration_size + 2 * max_varint_size +
             table.left.size() * worker_id_bound;
  }
  return encode(bound, [&](Writer& out) {
    for (const std::uint64_t number : header) {
      out.varint(number);
    }
    out.varint(tables.size());
    for (const Listing& table : tables) {
      out.sized(as_bytes(table.name));
      write_stated_declaration(out, table.declaration);
      out.varint(table.left.size());
      for (const WorkerId worker : table.left) {
        write_worker_id(out, worker);
      }
    }
  });
}

std::vector<Listing> read_listings(Reader& in) {
  std::vector<Listing> tables(in.varint(in.left() / declaration_size));
  for (Listing& table : tables) {
    table.name = in.text();
    check_table_name(table.name);
    table.declaration = read_stated_declaration(in);
    for (std::uint64_t count = in.varint(in.left()); count > 0; --count) {
      table.left.insert(read_worker_id(in));
    }
  }
  return tables;
}

std::vector<std::byte> encode_step_counts(const std::vector<StepCount>& counts) {
  constexpr std::size_t each = 3 * max_varint_size + max_table_name;
  return encode(max_varint_size + counts.size() * each, [&](Writer& out) {
    out.varint(counts.size());
    for (const StepCount& count : counts) {
      out.sized(as_bytes(count.table));
      out.varint(count.steps);
      out.fixed(count.lineage);
    }
  });
}

std::vector<StepCount> read_step_counts(Reader& in) {
  std::vector<StepCount> counts(in.varint(in.left() / sizeof(StepCount::lineage)));
  for (StepCount& count : counts) {
    count = {std::string(in.text()), in.varint(), in.fixed<std::uint32_t>()};
  }
  return counts;
}

void LossAgreement::on_new_primary(std::int32_t part) {
  if (!due_ || router_.term(part).origin >= router_.term(newest_).origin) {
    newest_ = part;
  }
  due_ = true;
  awaited_ = 0;
}

bool LossAgreement::begin() {
  if (awaited_ != 0) {
    return false;
  }
  std::uint64_t origins = 0;
  std::uint64_t takeovers = 0;
  for (std::int32_t part = 0; part < client_.parts(); ++part) {
    origins += router_.term(part).origin;
    takeovers += router_.term(part).takeovers;
  }
  generation_ = (origins << 24) + takeovers;
  const std::int32_t blamed =
      router_.term(newest_).takeovers == 0 ? newest_ : router_.backup(newest_).id().rank;
  lost_.clear();
  complete_ = false;
  tell_all(Kind::survey, encode(3 * max_varint_size, [&](Writer& out) {
             out.varint(generation_);
             out.varint(static_cast<std::uint64_t>(blamed));
             out.varint(origins);
           }));
  awaited_ = client_.parts();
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
  for (std::int32_t part = 0; part < client_.parts(); ++part) {
    router_.post(part, {.kind = kind}, payload);
  }
}

}  // namespace pushmesh::store
