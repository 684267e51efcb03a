#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "memory/buffer.h"

namespace pushmesh {
namespace {

TEST(CopyBlock, CopiesJustItsBytesWhereverTheBlocksLie) {
  constexpr std::size_t page = 4096;
  constexpr std::size_t from = 3 * page;
  std::vector<std::byte> original(9 * page);
  for (std::size_t i = 0; i < original.size(); ++i) {
    original[i] = static_cast<std::byte>(i % 251);
  }
  for (const std::size_t to : {std::size_t{16}, from - page + 16, from, from + 1, from + page + 16,
                               from + 3 * page + 31, from + 3 * page + 32}) {
    for (const std::size_t size : {0, 1, 2047, 2048, 2049, 8192, 9001}) {
      std::vector<std::byte> memory = original;
      std::vector<std::byte> expected = original;
      std::copy_n(&original[from], size, &expected[to]);
      copy_block(&memory[to], &memory[from], size);
      ASSERT_EQ(memory, expected) << size << " bytes to " << to;
    }
  }
}

}  // namespace
}  // namespace pushmesh
