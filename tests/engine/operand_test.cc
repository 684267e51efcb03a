#include "engine/operand.h"

#include <array>

#include "support/failure.h"

namespace pushmesh {
namespace {

class ReusedOperand : public testing::Test {
 protected:
  ReusedOperand() { assign(plain()); }

  Tensor plain() {
    return {.data = values.data(),
            .device = {PUSHMESH_DEVICE_CPU, 0},
            .ndim = 1,
            .dtype = {PUSHMESH_DTYPE_UINT, 8, 1},
            .shape = &length};
  }

  void assign(const Tensor& tensor) { operand.assign(tensor, Operand::Use::source, memory); }

  std::vector<std::uint8_t> loaded(const Tensor& tensor) {
    assign(tensor);
    operand.load();
    const auto* first = reinterpret_cast<const std::uint8_t*>(operand.data());
    return {first, first + operand.size()};
  }

  std::array<std::uint8_t, 4> values{0, 1, 2, 3};
  std::int64_t length = 2;
  Memory memory;
  Operand operand;
};

TEST_F(ReusedOperand, FollowsEveryChangeOfItsTensor) {
  using testing::ElementsAre;
  Tensor moved = plain();
  moved.data = &values[2];
  Tensor offset = plain();
  offset.byte_offset = 1;
  Tensor wide = plain();
  wide.dtype.bits = 16;
  std::int64_t stride = 3;
  Tensor strided = plain();
  strided.strides = &stride;

  const std::vector<std::pair<Tensor, std::vector<std::uint8_t>>> changes{
      {moved, {2, 3}}, {offset, {1, 2}}, {wide, {0, 1, 2, 3}}, {strided, {0, 3}}};
  for (const auto& [tensor, expected] : changes) {
    EXPECT_EQ(loaded(tensor), expected);
    EXPECT_THAT(loaded(plain()), ElementsAre(0, 1));
  }
  length = 3;
  EXPECT_THAT(loaded(plain()), ElementsAre(0, 1, 2));
}

TEST_F(ReusedOperand, StillRefusesNullData) {
  Tensor null = plain();
  null.data = nullptr;
  EXPECT_THAT(thrown_by([&] { assign(null); }), FailsWith(Code::invalid_argument, "is null"));
}

}  // namespace
}  // namespace pushmesh
