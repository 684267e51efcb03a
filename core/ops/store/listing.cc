#include "ops/store/listing.h"

#include "ops/store/payload.h"

namespace pushmesh::store {

void write_stated_declaration(Writer& out, const Declaration& declaration) {
  write_declaration(out, declaration);
  out.fixed(declaration.stated);
  out.fixed(declaration.stated_flags);
}

Declaration read_stated_declaration(Reader& in) {
  Declaration declaration = read_declaration(in);
  declaration.stated = in.fixed<std::uint32_t>();
  declaration.stated_flags = in.fixed<std::uint32_t>();
  return declaration;
}

std::vector<std::byte> encode_listings(std::initializer_list<std::uint64_t> numbers,
                                       const std::vector<Listing>& tables) {
  std::size_t bound = (numbers.size() + 1) * max_varint_size;
  for (const Listing& table : tables) {
    bound +=
        table.name.size() + stated_declaration_size + (2 + table.left.size()) * max_varint_size;
  }
  return encode(bound, [&](Writer& out) {
    for (const std::uint64_t number : numbers) {
      out.varint(number);
    }
    out.varint(tables.size());
    for (const Listing& table : tables) {
      out.sized(as_bytes(table.name));
      write_stated_declaration(out, table.declaration);
      out.varint(table.left.size());
      for (const std::int32_t worker : table.left) {
        out.varint(static_cast<std::uint64_t>(worker));
      }
    }
  });
}

std::vector<Listing> read_listings(Reader& in) {
  std::vector<Listing> tables(in.varint(in.left() / stated_declaration_size));
  for (Listing& table : tables) {
    table.name = in.text();
    check_table_name(table.name);
    table.declaration = read_stated_declaration(in);
    for (std::uint64_t count = in.varint(max_nodes); count > 0; --count) {
      table.left.insert(static_cast<std::int32_t>(in.varint(max_nodes)));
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

}  // namespace pushmesh::store
