#include "memory/budget.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "support/failure.h"

namespace pushmesh {
namespace {

constexpr std::uint64_t mebibyte = std::uint64_t{1} << 20;

TEST(Budget, TablesLeaveAnEighthAndNothingPassesTheLimit) {
  Budget budget(800);
  EXPECT_THAT(thrown_by([&] { Charge(budget, 701, Budget::Use::tables); }),
              FailsWith(Code::out_of_memory, "an eighth"));
  Charge tables(budget, 600, Budget::Use::tables);
  Charge transit(budget, 200);
  for (const Budget::Use use : {Budget::Use::tables, Budget::Use::transit}) {
    EXPECT_THAT(thrown_by([&] { Charge(budget, 1, use); }),
                FailsWith(Code::out_of_memory, "600 are in tables and 200 in requests"));
  }
  transit = {};
  tables.absorb(Charge(budget, 100, Budget::Use::tables));
  EXPECT_EQ(budget.room(), 100);
  tables = {};
  EXPECT_EQ(budget.used() + budget.in_tables(), 0);
}

TEST(Budget, ThePoolKeepsNoUnusedMemoryBeyondIt) {
  const auto pool = std::make_shared<Heap>();
  Budget budget(100 * mebibyte, pool);
  std::vector<Block> kept;
  for (std::uint64_t size = 30 * mebibyte; size < 96 * mebibyte; size += 4 * mebibyte) {
    pool->allocate(size);
    kept.push_back(pool->allocate(1000));
    ASSERT_LE(pool->reserved(), 100 * mebibyte + 8 * mebibyte);
  }
  const Charge tables(budget, 80 * mebibyte, Budget::Use::tables);
  EXPECT_LE(pool->reserved(), 20 * mebibyte);
}

TEST(Budget, ServersShareHalfAndNoOptionPassesTheCapacity) {
  EXPECT_EQ(server_budget(0, 1, 800), 400);
  EXPECT_EQ(server_budget(0, 4, 800), 100);
  EXPECT_EQ(server_budget(600, 4, 800), 600);
  EXPECT_EQ(server_budget(8000, 1, 800), 700);
}

class Cgroup : public testing::Test {
 protected:
  ~Cgroup() override { std::filesystem::remove_all(root); }

  void write(const std::string& path, const char* text) const {
    std::filesystem::create_directories(std::filesystem::path(root + path).parent_path());
    std::ofstream(root + path) << text << '\n';
  }

  const std::string root = fmt::format("{}cgroup-{}", testing::TempDir(), getpid());
};

TEST_F(Cgroup, TheLowestLimitAboveTheProcessCounts) {
  EXPECT_EQ(cgroup_memory_limit(root), UINT64_MAX);
  write("/proc/self/mountinfo",
        "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        "30 22 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate");
  write("/proc/self/cgroup", "0::/slurm/job_7/step:0");
  write("/sys/fs/cgroup/slurm/job_7/step:0/memory.max", "max");
  write("/sys/fs/cgroup/slurm/job_8/memory.max", "1");
  EXPECT_EQ(cgroup_memory_limit(root), UINT64_MAX);
  write("/sys/fs/cgroup/slurm/job_7/memory.max", "2000");
  write("/sys/fs/cgroup/slurm/memory.max", "3000");
  EXPECT_EQ(cgroup_memory_limit(root), 2000);

  // In a namespace of its own, the container's cgroup is the top.
  write("/proc/self/cgroup", "0::/");
  write("/sys/fs/cgroup/memory.max", "5000");
  EXPECT_EQ(cgroup_memory_limit(root), 5000);
}

TEST_F(Cgroup, AContainerOfVersion1SeesOnlyItsSubtree) {
  write("/proc/self/mountinfo",
        "31 22 0:27 /docker/ab /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu\n"
        "32 22 0:28 /docker/ab /my\\040cgroups/memory ro - cgroup cgroup rw,blkio,memory\n"
        "33 22 0:28 /docker/a /other ro - cgroup cgroup rw,blkio,memory\n"
        "34 22 0:29 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw");
  write("/proc/self/cgroup", "5:cpu:/docker/ab\n4:blkio,memory:/docker/ab/inner\n0::/");
  write("/other/memory.limit_in_bytes", "1");
  write("/my cgroups/memory/inner/memory.limit_in_bytes", "9223372036854771712");
  write("/my cgroups/memory/memory.limit_in_bytes", "1073741824");
  EXPECT_EQ(cgroup_memory_limit(root), 1073741824);
}

}  // namespace
}  // namespace pushmesh
