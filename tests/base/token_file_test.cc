#include "base/token_file.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <barrier>
#include <filesystem>
#include <fstream>
#include <future>
#include <set>

#include "base/failure.h"

namespace pushmesh {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using testing::HasSubstr;

class TokenFile : public testing::Test {
 protected:
  TokenFile() { fs::create_directory(home); }
  ~TokenFile() override { fs::remove_all(home); }

  [[nodiscard]] Settings load(Settings settings = {}) const {
    load_token({{"HOME", home}}, settings);
    return settings;
  }

  void save(const std::string& bytes) const {
    std::ofstream(path, std::ios::binary) << bytes;
    fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);
  }

  const fs::path home = fs::path(testing::TempDir()) / fmt::format("token-file-{}", getpid());
  const fs::path path = home / ".pushmesh-token";
};

TEST_F(TokenFile, IsMadeOnceByManyAtOnceAndIsPrivate) {
  constexpr int count = 16;
  std::set<std::string> tokens;
  for (std::size_t round = 1; round <= 5; ++round) {
    fs::remove(path);
    std::barrier start(count);
    std::vector<std::future<Settings>> makers;
    makers.reserve(count);
    for (int index = 0; index < count; ++index) {
      makers.push_back(std::async(std::launch::async, [&] {
        start.arrive_and_wait();
        return load();
      }));
    }
    for (auto& maker : makers) {
      tokens.insert(maker.get().token);
    }
    EXPECT_EQ(tokens.size(), round);
  }
  EXPECT_THAT(load().token, testing::MatchesRegex("[0-9a-f]{64}"));
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(std::distance(fs::directory_iterator(home), {}), 1);
}

TEST_F(TokenFile, IsLeftAloneByAJobThatHasATokenOrIsOpen) {
  EXPECT_EQ(load({.token = "mine"}).token, "mine");
  EXPECT_EQ(load({.insecure = true}).token, "");
  EXPECT_TRUE(fs::is_empty(home));
}

TEST_F(TokenFile, IsReadAsPeopleSaveIt) {
  for (const std::string& bytes : {"s3 X"s, "s3 X\n"s, "s3 X\r\n"s, "\n s3 X\t\r\n\r\n"s,
                                   "\xef\xbb\xbfs3 X\r\n"s, "\xff\xfes\0003\0 \0X\0\r\0\n\0"s}) {
    save(bytes);
    EXPECT_EQ(load().token, "s3 X") << bytes;
  }
}

TEST_F(TokenFile, WithoutOneLineIsNamed) {
  for (const std::string& bytes : {""s, " \r\n"s, "one\ntwo\n"s, "a\0b"s, std::string(5000, 'x')}) {
    save(bytes);
    EXPECT_THAT(failure_of([&] { std::ignore = load(); }),
                HasSubstr(path.string() + " must hold one line"));
  }
  EXPECT_THAT(failure_of([&] { std::ignore = load({.token_file = home}); }),
              HasSubstr("not a regular file"));
}

TEST_F(TokenFile, ThatOthersCanReadIsRefused) {
  for (const fs::perms wider :
       {fs::perms::group_read, fs::perms::others_read, fs::perms::others_write}) {
    save("hunter2");
    fs::permissions(path, wider, fs::perm_options::add);
    EXPECT_THAT(failure_of([&] { std::ignore = load(); }),
                testing::AllOf(HasSubstr("chmod 600 " + path.string()),
                               testing::Not(HasSubstr("hunter2"))));
  }
}

TEST_F(TokenFile, CanBeNamed) {
  const Settings named = load({.token_file = "~/other"});
  EXPECT_EQ(named.token_file, home / "other");
  EXPECT_NE(named.token, load().token);
  EXPECT_THAT(
      failure_of([&] { std::ignore = load({.token_file = "~/no/folder"}); }, Code::unavailable),
      HasSubstr("no/folder: No such file"));
}

TEST_F(TokenFile, GoesToAPrivateTemporaryFolderWithoutAHome) {
  const Environment homeless{{"HOME", home / "absent"}, {"TMPDIR", home}};
  Settings settings;
  load_token(homeless, settings);
  const fs::path folder = home / fmt::format("pushmesh-{}", geteuid());
  EXPECT_EQ(settings.token_file, folder / "token");

  fs::permissions(folder, fs::perms::all);
  settings = {};
  EXPECT_THAT(failure_of([&] { load_token(homeless, settings); }, Code::unavailable),
              HasSubstr("set PUSHMESH_TOKEN"));
}

}  // namespace
}  // namespace pushmesh
