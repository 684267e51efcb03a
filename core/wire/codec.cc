#include "wire/codec.h"

#include "base/status.h"

namespace pushmesh {

void fail_malformed(std::string_view problem) {
  fail(Code::peer_lost, "it broke the protocol: {}", problem);
}

void Writer::overflow() { fail(Code::internal, "a message outgrew the room reserved for it"); }

std::pair<std::uint64_t, const std::byte*> Reader::finish_varint(std::uint8_t first, Reader rest) {
  std::uint64_t value = first & 0x7f;
  for (unsigned shift = 7; shift < 64; shift += 7) {
    const auto byte = rest.fixed<std::uint8_t>();
    value |= static_cast<std::uint64_t>(byte & 0x7f) << shift;
    if (byte < 0x80) {
      return {value, rest.next_};
    }
  }
  fail_malformed("an integer is too long");
}

}  // namespace pushmesh
