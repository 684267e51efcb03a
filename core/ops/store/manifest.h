// What a snapshot holds, as docs/internals/snapshot-format.md specifies. Nothing here does I/O.
#pragma once

#include <sodium.h>

#include <cstdint>
#include <string>
#include <vector>

#include "ops/store/declaration.h"
#include "ops/store/rule.h"
#include "wire/secrets.h"

namespace pushmesh::store {

/// BLAKE2b-256 of bytes that come in pieces, as `b2sum -l 256` gives it.
class Checksum {
 public:
  Checksum() { crypto_generichash_init(&state_, nullptr, 0, sizeof(Digest)); }

  Checksum& add(Bytes bytes) {
    crypto_generichash_update(&state_, reinterpret_cast<const unsigned char*>(bytes.data()),
                              bytes.size());
    return *this;
  }

  Digest finish() {
    Digest digest;
    crypto_generichash_final(&state_, digest.data(), digest.size());
    return digest;
  }

 private:
  crypto_generichash_state state_;
};

inline constexpr std::uint32_t snapshot_format = 1;

struct TableEntry {
  std::string name;
  Declaration declaration;
  Progress progress;
};

/// One server's file: for each of its sections in turn, so many records of a key and a stored row.
struct ShardEntry {
  struct Section {
    std::string table;
    std::uint64_t rows;
  };

  std::vector<Section> sections;
  Digest checksum{};
};

struct Manifest {
  std::uint64_t token = 0;  ///< Random, and part of the name of each shard's file.
  std::vector<TableEntry> tables;
  std::vector<ShardEntry> shards;  ///< By rank.

  /// Throws mismatch if there is none.
  [[nodiscard]] const TableEntry& table(const std::string& name) const;
  /// The size of the shard's file. Throws mismatch if the entry makes no sense.
  [[nodiscard]] std::uint64_t size_of(const ShardEntry& shard) const;
};

std::size_t progress_bound(const Progress& progress);
void write_progress(Writer& out, const Progress& progress);
Progress read_progress(Reader& in);

std::vector<std::byte> encode_shard_entry(const ShardEntry& shard);
ShardEntry read_shard_entry(Reader& in);

std::vector<std::byte> encode_manifest(const Manifest& manifest);

/// Takes any bytes. Throws mismatch unless they are a whole manifest that makes sense.
Manifest parse_manifest(Bytes file);

/// The same for the bytes between the format's number and the checksum, which a fuzzer cannot
/// forge.
Manifest parse_manifest_body(Bytes body);

}  // namespace pushmesh::store
