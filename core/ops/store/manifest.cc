#include "ops/store/manifest.h"

#include <algorithm>
#include <bit>

#include "ops/store/keys.h"
#include "ops/store/rpc.h"

namespace pushmesh::store {
namespace {

constexpr std::string_view magic = "PUSHMESH";
constexpr std::size_t header_size = magic.size() + sizeof snapshot_format;

/// Far beyond any disk, and low enough that nothing computed from it overflows.
constexpr std::uint64_t largest_size = std::uint64_t{1} << 56;

[[noreturn]] void fail_damaged(std::string_view problem) {
  fail(Code::mismatch, "its manifest is damaged: {}", problem);
}

void write_table(Writer& out, const TableEntry& table) {
  out.sized(as_bytes(table.name));
  write_declaration(out, table.declaration);
  write_progress(out, table.progress);
}

TableEntry read_table(Reader& in) {
  TableEntry table{std::string(in.text()), read_declaration(in), read_progress(in)};
  check_table_name(table.name);
  return table;
}

Manifest read_body(Reader in) {
  Manifest manifest{in.fixed<std::uint64_t>()};
  for (std::uint64_t count = in.varint(); count != 0; --count) {
    manifest.tables.push_back(read_table(in));
  }
  if (std::ranges::adjacent_find(manifest.tables, std::greater_equal{}, &TableEntry::name) !=
      manifest.tables.end()) {
    fail(Code::mismatch, "its tables are not in the order of their names");
  }
  for (std::uint64_t count = in.varint(); count != 0; --count) {
    std::ignore = manifest.size_of(manifest.shards.emplace_back(read_shard_entry(in)));
  }
  if (manifest.shards.empty() || in.left() != 0) {
    fail(Code::mismatch, "it does not end with a list of shards");
  }
  return manifest;
}

}  // namespace

std::size_t progress_bound(const Progress& progress) {
  return 3 * max_varint_size * (1 + progress.phases.size());
}

void write_progress(Writer& out, const Progress& progress) {
  out.varint(progress.step);
  out.varint(progress.phases.size());
  for (const Progress::Phase& phase : progress.phases) {
    out.varint(phase.first);
    out.fixed(std::bit_cast<std::uint64_t>(phase.learning_rate));
    out.fixed(std::bit_cast<std::uint64_t>(phase.momentum));
  }
}

Progress read_progress(Reader& in) {
  Progress progress{in.varint(largest_size)};
  std::vector<Progress::Phase>& phases = progress.phases;
  for (std::uint64_t count = in.varint(); count != 0; --count) {
    const std::uint64_t earlier = phases.empty() ? 0 : phases.back().first;
    const Progress::Phase phase{in.varint(progress.step),
                                std::bit_cast<double>(in.fixed<std::uint64_t>()),
                                std::bit_cast<double>(in.fixed<std::uint64_t>())};
    check_learning_rate(phase.learning_rate);
    const bool sound = phase.first > earlier && phase.momentum > 0 && phase.momentum <= 1;
    if (!sound) {
      fail(Code::mismatch, "a history of learning rates makes no sense");
    }
    phases.push_back(phase);
  }
  return progress;
}

const TableEntry& Manifest::table(const std::string& name) const {
  const auto found = std::ranges::lower_bound(tables, name, {}, &TableEntry::name);
  if (found == tables.end() || found->name != name) {
    fail(Code::mismatch, "a shard has rows of the unknown table \"{}\"", name);
  }
  return *found;
}

std::uint64_t Manifest::size_of(const ShardEntry& shard) const {
  std::uint64_t size = 0;
  for (const auto& [name, rows] : shard.sections) {
    const std::uint64_t record = sizeof(Key) + RowLayout(table(name).declaration).stride;
    if (rows > (largest_size - size) / record) {
      fail(Code::mismatch, "a shard has too many rows");
    }
    size += rows * record;
  }
  return size;
}

std::vector<std::byte> encode_shard_entry(const ShardEntry& shard) {
  std::size_t bound = max_varint_size + sizeof(Digest);
  for (const ShardEntry::Section& section : shard.sections) {
    bound += 2 * max_varint_size + section.table.size();
  }
  return encode(bound, [&](Writer& out) {
    out.varint(shard.sections.size());
    for (const auto& [table, rows] : shard.sections) {
      out.sized(as_bytes(table));
      out.varint(rows);
    }
    out.fixed(shard.checksum);
  });
}

ShardEntry read_shard_entry(Reader& in) {
  ShardEntry shard;
  for (std::uint64_t count = in.varint(); count != 0; --count) {
    shard.sections.push_back({std::string(in.text()), in.varint()});
  }
  shard.checksum = in.fixed<Digest>();
  return shard;
}

std::vector<std::byte> encode_manifest(const Manifest& manifest) {
  std::vector<std::byte> shards;
  for (const ShardEntry& shard : manifest.shards) {
    std::ranges::copy(encode_shard_entry(shard), std::back_inserter(shards));
  }
  std::size_t bound = header_size + 3 * max_varint_size + shards.size();
  for (const TableEntry& table : manifest.tables) {
    bound += table.name.size() + declaration_size + progress_bound(table.progress);
  }
  std::vector<std::byte> file = encode(bound, [&](Writer& out) {
    out.raw(as_bytes(magic));
    out.fixed(snapshot_format);
    out.fixed(manifest.token);
    out.varint(manifest.tables.size());
    for (const TableEntry& table : manifest.tables) {
      write_table(out, table);
    }
    out.varint(manifest.shards.size());
    out.raw(shards);
  });
  const Digest checksum = Checksum().add(file).finish();
  std::ranges::copy(std::as_bytes(std::span(checksum)), std::back_inserter(file));
  return file;
}

Manifest parse_manifest(Bytes file) {
  if (file.size() < header_size + sizeof(Digest)) {
    fail_damaged("it is truncated");
  }
  Reader in(file);
  if (!std::ranges::equal(in.raw(magic.size()), as_bytes(magic))) {
    fail_damaged("it does not begin as one");
  }
  if (const auto format = in.fixed<std::uint32_t>(); format != snapshot_format) {
    fail(Code::mismatch, "it has format {}, and this release of Pushmesh reads format {}", format,
         snapshot_format);
  }
  const Bytes body = in.raw(in.left() - sizeof(Digest));
  if (Checksum().add(file.first(header_size + body.size())).finish() != in.fixed<Digest>()) {
    fail_damaged("its checksum is wrong, so it was truncated or altered");
  }
  return parse_manifest_body(body);
}

Manifest parse_manifest_body(Bytes body) {
  try {
    return read_body(Reader(body));
  } catch (const Error& error) {
    // A Reader blames a peer.
    fail_damaged(error.status().code() == Code::peer_lost ? "it is malformed" : error.what());
  }
}

}  // namespace pushmesh::store
