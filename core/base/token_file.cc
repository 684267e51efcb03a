#include "base/token_file.h"

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <optional>

#include "base/descriptor.h"
#include "base/network.h"
#include "base/status.h"
#include "base/text.h"

namespace pushmesh {
namespace {

constexpr std::string_view token_file_name = ".pushmesh-token";
constexpr std::size_t largest_token_file = 4096;
constexpr mode_t access_of_others = S_IRWXG | S_IRWXO;

/// Drops what editors and shells put around a line: a byte order mark, UTF-16's zeros, line ends.
std::string saved_line(std::string text) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    std::erase(text.erase(0, 2), '\0');
  } else if (text.starts_with("\xef\xbb\xbf")) {
    text.erase(0, 3);
  }
  return std::string(trim(text));
}

/// Nothing if there is no such file.
std::optional<std::string> read_token(const std::string& path) {
  const std::string action = "cannot read the token file " + path;
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0 && (errno == ENOENT || errno == ENOTDIR)) {
    return std::nullopt;
  }
  const Descriptor file(fd, action);
  struct stat status{};
  if (fstat(fd, &status) != 0) {
    fail_system(action, errno);
  }
  if (!S_ISREG(status.st_mode)) {
    fail(Code::invalid_argument, "the token file {} is not a regular file", path);
  }
  if ((status.st_mode & access_of_others) != 0) {
    fail(Code::invalid_argument,
         "the token file {0} is open to other users (mode {1:o}); run `chmod 600 {0}`, or delete "
         "it if they may have read it",
         path, status.st_mode & ACCESSPERMS);
  }
  std::string text(largest_token_file + 1, '\0');
  const ssize_t size = read(fd, text.data(), text.size());
  if (size < 0) {
    fail_system(action, errno);
  }
  text.resize(static_cast<std::size_t>(size));
  std::string token = saved_line(text);
  if (token.empty() || text.size() > largest_token_file ||
      token.find_first_of(std::string_view("\0\r\n", 3)) != std::string::npos) {
    fail(Code::invalid_argument,
         "the token file {} must hold one line of text, of up to {} bytes; delete it to get a new "
         "token",
         path, largest_token_file);
  }
  return token;
}

/// The file appears whole or not at all, and the first of several makers wins: link() replaces
/// nothing, and is atomic over NFS too. Returns 0 or an errno value.
int make_token(const std::string& path) {
  std::array<std::uint64_t, 4> bits{};
  if (getentropy(bits.data(), sizeof bits) != 0) {
    fail_system("cannot make a token", errno);
  }
  const std::string line =
      fmt::format("{:016x}{:016x}{:016x}{:016x}\n", bits[0], bits[1], bits[2], bits[3]);
  std::string draft = path + ".XXXXXX";
  const int fd = mkostemp(draft.data(), O_CLOEXEC);
  if (fd < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOMEM)) {
    fail_system("cannot create the token file " + path, errno);  // No other folder would do better.
  }
  if (fd < 0) {
    return errno;
  }
  const Descriptor file(fd, "");
  struct stat status{};
  int error = 0;
  errno = ENOSPC;  // For a short write.
  if (fstat(fd, &status) == 0 && (status.st_mode & access_of_others) != 0) {
    error = ENOTSUP;  // The file system keeps no modes.
  } else if (write(fd, line.data(), line.size()) != std::ssize(line) || fsync(fd) != 0 ||
             (link(draft.c_str(), path.c_str()) != 0 && errno != EEXIST)) {
    error = errno;
  }
  unlink(draft.c_str());
  return error;
}

/// Returns 0, or the errno value that says why the file could not be made.
int use_token_file(const std::string& path, Settings& settings) {
  std::optional<std::string> token = read_token(path);
  if (!token) {
    const int error = make_token(path);
    if (token = read_token(path); !token) {
      return error != 0 ? error : ENOENT;
    }
  }
  settings.token = std::move(*token);
  settings.token_file = path;
  return 0;
}

/// After `sudo -E` or `su -m`, HOME is another user's, who could not read a file made there.
std::string home_folder(const Environment& environment) {
  std::string home(variable(environment, "HOME"));
  struct stat status{};
  const bool foreign = stat(home.c_str(), &status) == 0 && status.st_uid != geteuid() &&
                       (geteuid() == 0 || access(home.c_str(), W_OK) != 0);
  if (!home.empty() && !foreign) {
    return home;
  }
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> strings{};
  getpwuid_r(geteuid(), &entry, strings.data(), strings.size(), &found);
  return found != nullptr ? entry.pw_dir : "";
}

/// For a user without a home to write in, as in many containers. "" if somebody else has the name.
std::string private_temporary_folder(const Environment& environment) {
  const std::string_view parent = variable(environment, "TMPDIR");
  std::string folder = fmt::format("{}/pushmesh-{}", parent.empty() ? "/tmp" : parent, geteuid());
  mkdir(folder.c_str(), S_IRWXU);
  struct stat status{};
  const bool own = lstat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
                   status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
  return own ? folder : "";
}

}  // namespace

void load_token(const Environment& environment, Settings& settings) {
  std::string path = std::exchange(settings.token_file, {});
  if (!settings.token.empty() || settings.insecure) {
    return;
  }
  if (!path.empty()) {
    if (path.starts_with("~/")) {
      path.replace(0, 1, home_folder(environment));
    }
    if (const int error = use_token_file(path, settings); error != 0) {
      fail_system("cannot create the token file " + path, error);
    }
    return;
  }
  const std::string home = home_folder(environment);
  if (!home.empty() && access(home.c_str(), X_OK) == 0 &&
      use_token_file(fmt::format("{}/{}", home, token_file_name), settings) == 0) {
    return;
  }
  const std::string folder = private_temporary_folder(environment);
  if (folder.empty() || use_token_file(folder + "/token", settings) != 0) {
    fail(Code::unavailable,
         "a job needs a token, and neither the home folder nor the temporary folder can hold a "
         "private file for one; set PUSHMESH_TOKEN, or PUSHMESH_TOKEN_FILE");
  }
}

std::string token_advice(std::string_view token_file) {
  constexpr std::string_view by_variable =
      "give the scheduler and every node the same PUSHMESH_TOKEN";
  if (token_file.empty()) {
    return fmt::format("{}, or set it nowhere and give every host the same ~/{}", by_variable,
                       token_file_name);
  }
  return fmt::format(
      "copy the token file of the scheduler's host (~/{} by default) to {} on {}, or {}",
      token_file_name, token_file, host_name(), by_variable);
}

}  // namespace pushmesh
