// A snapshot's manifest, and the rows of its shards.
#include "fuzz/input.h"
#include "ops/store/records.h"

namespace pushmesh::fuzz {
namespace {

using namespace store;

/// Larger shards only take longer.
constexpr std::uint64_t largest_shard = std::uint64_t{16} << 10;

/// What lies between the format's number and the checksum.
Packet body_of(const Manifest& manifest) {
  constexpr std::ptrdiff_t header = 12;
  const Packet file = encode_manifest(manifest);
  return {file.begin() + header, file.end() - sizeof(Digest)};
}

Packet sound_body(Input& input) {
  Declaration declaration = default_declaration(input.below(PUSHMESH_UPDATE_ADAM + 1));
  declaration.width = 1 + input.below(8);
  declaration.flags = input.flag() ? PUSHMESH_TABLE_DENSE : 0;
  declaration.momentum = declaration.update == PUSHMESH_UPDATE_SGD ? 0.5 : 0;
  const TableEntry table{"a", checked(declaration), {.step = 3, .phases = {{1, 0.1, 0.5}}}};
  Manifest manifest{.tables = {table}, .shards = {{.sections = {{"a", 2}}}, {}}};
  if (input.flag()) {
    manifest.tables.emplace_back(table).name = "b";
  }
  return body_of(manifest);
}

/// Takes a step with some restored rows and a new one, whatever they hold.
void use(Shard& shard) {
  const std::array<Key, 2> keys{0, 1};
  if (shard.layout().stride <= largest_shard) {
    Packet values(keys.size() * shard.layout().value_bytes);
    shard.pull(keys, values.data());
    const Batch batch{keys, values.data()};
    shard.step({&batch, 1}, 0.25);
  }
}

void load(const Manifest& manifest, Input& input) {
  Budget budget(std::uint64_t{1} << 20);
  const auto servers = static_cast<std::uint32_t>(1 + input.below(3));
  Loader loader(manifest, input.below(servers), servers, budget);
  for (std::size_t writer = 0; writer < manifest.shards.size(); ++writer) {
    if (loader.needs(writer) && manifest.size_of(manifest.shards[writer]) <= largest_shard) {
      std::ignore = loader.read(writer, [&](std::span<std::byte> room) {
        std::ranges::fill(room, std::byte{});
        std::ranges::copy(input.take(room.size()), room.begin());
      });
    }
  }
  for (const auto& shard : loader.take()) {
    use(*shard);
  }
}

void fuzz_snapshot(Input input) {
  const int mode = input.below(8);
  Packet body = sound_body(input);
  for (int edits = input.below(8); edits > 0; --edits) {
    input.edit(body);
  }
  try {
    const Manifest manifest = mode == 0   ? parse_manifest(input.rest())
                              : mode == 1 ? parse_manifest_body(input.rest())
                                          : parse_manifest_body(body);
    const Packet file = encode_manifest(manifest);
    require(encode_manifest(parse_manifest(file)) == file, "a manifest survives a round trip");
    load(manifest, input);
  } catch (const Error& error) {
    const Code code = error.status().code();
    require(code == Code::mismatch || code == Code::out_of_memory, "a bad snapshot is a mismatch");
  }
}

}  // namespace
}  // namespace pushmesh::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  pushmesh::fuzz::fuzz_snapshot({data, size});
  return 0;
}
