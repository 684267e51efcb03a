// docs/internals/wire-format.md has the fields, and capi/cli/local_jobs.cc reads them.
#include "cluster/advertisement.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>

#include "base/status.h"
#include "base/text.h"

namespace pushmesh::control {
namespace {

constexpr std::size_t longest_command = 256;

/// This process's command line, fit for a terminal.
std::string own_command(const std::string& token) {
  std::ifstream file("/proc/self/cmdline");
  std::string command;
  for (std::string word; command.size() < longest_command && std::getline(file, word, '\0');) {
    if (command.empty() && word.find(' ') == std::string::npos) {
      word.erase(0, word.rfind('/') + 1);
    }
    if (!token.empty() && (word == token || word.ends_with('=' + token))) {
      word.replace(word.size() - token.size(), token.size(), "***");
    }
    append_item(command, word, " ");
  }
  return printable(clip(command, longest_command));
}

}  // namespace

Descriptor advertise(const Settings& settings, std::string_view address,
                     std::uint64_t scheduler_id) {
  Descriptor result;
  const Status outcome = attempt([&] {
    std::string text;
    const auto add = [&](std::string_view name, const auto& value) {
      text += fmt::format("{}={}{}", name, value, '\0');
    };
    add("scheduler", address);
    add("token", settings.token);
    add("job_name", settings.job_name);
    if (settings.workers) {
      add("workers", *settings.workers);
    }
    if (settings.servers) {
      add("servers", *settings.servers);
    }
    add("command", own_command(settings.token));
    add("since", clock_ns());
    add("id", scheduler_id);

    rlimit limit{};
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < text.size()) {
      fail_system("ulimit -f", EFBIG);  // Writing would raise SIGXFSZ.
    }
    Descriptor file(memfd_create("pushmesh-job", MFD_CLOEXEC), "memfd_create");
    if (write(file.get(), text.data(), text.size()) < 0) {
      fail_system("write", errno);
    }
    result = std::move(file);
  });
  if (!outcome.ok()) {
    const Log log(settings.log_level);
    log(LogLevel::info, "`pushmesh status` will not find this process: {}", outcome.message());
  }
  return result;
}

}  // namespace pushmesh::control
