#include "wire/codec.h"

#include <array>

#include "support/failure.h"
#include "transfer/schema.h"

namespace pushmesh {
namespace {

TEST(Codec, ValuesSurviveAndEveryTruncationIsRefused) {
  std::array<std::byte, 64> room{};
  Writer out(room);
  out.varint(127);
  out.varint(UINT64_MAX);
  out.signed_varint(INT64_MIN);
  out.signed_varint(-1);
  out.fixed(std::uint32_t{7});
  out.sized(as_bytes("twelve bytes"));
  EXPECT_EQ(out.size(), 1 + 10 + 10 + 1 + 4 + 13);

  const auto read_all = [&](std::size_t size) {
    Reader in(Bytes(room).first(size));
    return std::tuple{
        in.varint(), in.varint(), in.signed_varint(), in.signed_varint(), in.fixed<std::uint32_t>(),
        in.text()};
  };
  EXPECT_EQ(read_all(out.size()), std::tuple(127, UINT64_MAX, INT64_MIN, -1, 7, "twelve bytes"));
  for (std::size_t size = 0; size < out.size(); ++size) {
    EXPECT_THAT(thrown_by([&] { read_all(size); }), FailsWith(Code::peer_lost, "ends too early"));
  }
}

TEST(Codec, BoundsHold) {
  std::array<std::byte, 11> bytes{};
  bytes.fill(std::byte{0xff});
  EXPECT_THAT(thrown_by([&] { Reader(bytes).varint(); }), FailsWith(Code::peer_lost, "too long"));
  bytes[1] = {};
  EXPECT_THAT(thrown_by([&] { Reader(bytes).varint(126); }), FailsWith(Code::peer_lost, "range"));
  EXPECT_THAT(thrown_by([&] { Writer(bytes).sized(as_bytes("eleven long")); }),
              FailsWith(Code::internal, "outgrew"));
}

}  // namespace
}  // namespace pushmesh
