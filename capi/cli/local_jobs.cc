#include "local_jobs.h"

#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <sstream>

#include "run/descriptor.h"

namespace pushmesh::cli {
namespace {

using Path = std::filesystem::path;

// Any process can end or close a descriptor at any moment, so none of these throws.

std::vector<Path> entries_of(const Path& folder) {
  std::vector<Path> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; entry != end;
       entry.increment(error)) {
    entries.push_back(entry->path());
  }
  return entries;
}

Path target_of(const Path& link) {
  std::error_code error;
  return std::filesystem::read_symlink(link, error);
}

/// The items "name=value" of a file, each of which ends with a zero byte. Root could open another
/// user's file too, and gets none from it.
std::map<std::string, std::string> read_own_fields(const Path& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
  struct stat facts{};
  if (fstat(file.get(), &facts) != 0 || !S_ISREG(facts.st_mode) || facts.st_uid != geteuid()) {
    return {};
  }
  std::string text(std::size_t{1} << 20, '\0');
  text.resize(std::max<ssize_t>(read(file.get(), text.data(), text.size()), 0));
  std::istringstream items(text);
  std::map<std::string, std::string> fields;
  for (std::string name, value;
       std::getline(items, name, '=') && std::getline(items, value, '\0') && !items.eof();) {
    fields[name] = value;
  }
  return fields;
}

std::vector<Advertisement> find_advertisements() {
  std::vector<Advertisement> found;
  // The addresses of another network namespace would lead elsewhere from ours.
  const Path network = target_of("/proc/self/ns/net");
  for (const Path& process : entries_of("/proc")) {
    const auto pid = static_cast<pid_t>(std::strtol(process.filename().c_str(), nullptr, 10));
    struct stat facts{};
    if (pid == 0 || stat(process.c_str(), &facts) != 0 || facts.st_uid != geteuid() ||
        target_of(process / "ns/net") != network) {
      continue;
    }
    for (const Path& descriptor : entries_of(process / "fd")) {
      if (target_of(descriptor) == "/memfd:pushmesh-job (deleted)") {
        found.push_back({pid, read_own_fields(descriptor)});
      }
    }
  }
  // The id comes last, so these are still being written.
  std::erase_if(found, [](const Advertisement& each) { return each.field("id").empty(); });
  return found;
}

}  // namespace

std::string Advertisement::field(const std::string& name) const {
  return fields.contains(name) ? fields.at(name) : "";
}

std::uint64_t Advertisement::since() const {
  return std::strtoull(field("since").c_str(), nullptr, 10);
}

bool Advertisement::has_name(const std::string& name) const {
  // Launchers add to the name after a slash, and a framework may replace it.
  return (field("job_name") + '/').starts_with(name + '/') ||
         read_own_fields(fmt::format("/proc/{}/environ", pid))["PUSHMESH_JOB_NAME"] == name;
}

std::vector<LocalJob> local_jobs() {
  std::vector<Advertisement> found = find_advertisements();
  std::ranges::sort(found, {}, &Advertisement::since);
  std::vector<LocalJob> jobs;
  std::map<std::string, std::size_t> indices;
  for (Advertisement& each : found) {
    const std::size_t index = indices.try_emplace(each.field("id"), jobs.size()).first->second;
    jobs.resize(indices.size());
    jobs[index].push_back(std::move(each));
  }
  return jobs;
}

}  // namespace pushmesh::cli
