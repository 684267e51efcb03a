#include "memory/budget.h"

#include <unistd.h>

#include <fstream>
#include <optional>
#include <sstream>

namespace pushmesh {
namespace {

bool add_within(std::atomic<std::uint64_t>& sum, std::uint64_t bytes, std::uint64_t limit) {
  std::uint64_t before = sum.load(std::memory_order_relaxed);
  do {
    if (bytes > limit - before) {
      return false;
    }
  } while (!sum.compare_exchange_weak(before, before + bytes, std::memory_order_relaxed));
  return true;
}

}  // namespace

Budget::Budget(std::uint64_t limit, std::shared_ptr<Heap> pool) : pool_(std::move(pool)) {
  set_limit(limit);
}

void Budget::set_limit(std::uint64_t limit) {
  limit_ = limit;
  fit_pool();
}

void Budget::take(std::uint64_t bytes, Use use) {
  if (use == Use::scratch) {
    scratch_ += bytes;
    return;
  }
  if (!add_within(used_, bytes, limit_)) {
    const std::uint64_t tables = in_tables();
    fail(Code::out_of_memory,
         "it needs {} more bytes, {} are in tables and {} in requests and replies already, and "
         "memory_limit is {}; raise that, or add servers",
         bytes, tables, std::max(used(), tables) - tables, limit_);
  }
  if (use != Use::tables) {
    preposted_ += use == Use::preposted ? bytes : 0;
    return;
  }
  if (!add_within(tables_, bytes, limit_ - limit_ / 8)) {
    used_ -= bytes;
    fail(Code::out_of_memory,
         "it needs {} more bytes, {} are in tables already, and memory_limit is {}, of which an "
         "eighth is kept for requests and replies; raise that, or add servers",
         bytes, in_tables(), limit_);
  }
  fit_pool();
}

void Budget::give_back(std::uint64_t bytes, Use use) noexcept {
  if (use == Use::tables) {
    tables_ -= bytes;
    fit_pool();
  }
  preposted_ -= use == Use::preposted ? bytes : 0;
  (use == Use::scratch ? scratch_ : used_) -= bytes;
}

void Budget::fit_pool() noexcept {
  if (pool_) {
    pool_->set_ceiling(limit_ - in_tables());
  }
}

namespace {

bool lists_memory(const std::string& controllers) {
  return ("," + controllers + ",").find(",memory,") != std::string::npos;
}

/// The kernel writes a space in a mount's path as \040.
std::string without_escapes(const std::string& field) {
  std::string path;
  for (std::size_t at = 0; at < field.size(); ++at) {
    if (field[at] == '\\' && at + 3 < field.size()) {
      path += static_cast<char>(((field[at + 1] & 7) << 6) | ((field[at + 2] & 7) << 3) |
                                (field[at + 3] & 7));
      at += 3;
    } else {
      path += field[at];
    }
  }
  return path;
}

/// From lines such as "0::/a/b" for version 2, and "4:cpu,memory:/a/b" for version 1.
std::optional<std::string> own_cgroup(const std::string& root, bool version_2) {
  std::ifstream file(root + "/proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, path)) {
    if (version_2 ? controllers.empty() : lists_memory(controllers)) {
      return path;
    }
  }
  return std::nullopt;
}

/// The lowest number in the files called `name` from `mount` down to `mount` + `path`.
std::uint64_t lowest_limit(const std::string& mount, std::string path, const char* name) {
  std::uint64_t lowest = UINT64_MAX;
  for (;; path.resize(path.rfind('/'))) {
    if (std::uint64_t limit = 0; std::ifstream(mount + path + "/" + name) >> limit) {
      lowest = std::min(lowest, limit);
    }
    if (path.find('/') == std::string::npos) {
      return lowest;
    }
  }
}

}  // namespace

std::uint64_t cgroup_memory_limit(const std::string& root) {
  std::uint64_t lowest = UINT64_MAX;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // id, parent, device, top, mount point, ... - type, source, options
    const std::size_t dash = line.find(" - cgroup");
    if (dash == std::string::npos) {
      continue;
    }
    std::string skipped;
    std::string top;
    std::string mount;
    std::string type;
    std::string options;
    std::istringstream(line) >> skipped >> skipped >> skipped >> top >> mount;
    std::istringstream(line.substr(dash + 3)) >> type >> skipped >> options;
    const bool version_2 = type == "cgroup2";
    const auto path =
        version_2 || lists_memory(options) ? own_cgroup(root, version_2) : std::nullopt;
    // A container may be shown only a subtree, whose top the path then starts with.
    top = top == "/" ? "" : without_escapes(top);
    if (path && (*path + "/").starts_with(top + "/")) {
      lowest =
          std::min(lowest, lowest_limit(root + without_escapes(mount), path->substr(top.size()),
                                        version_2 ? "memory.max" : "memory.limit_in_bytes"));
    }
  }
  return lowest;
}

std::uint64_t memory_capacity() {
  static const std::uint64_t bytes =
      std::min(cgroup_memory_limit(), static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES)) *
                                          static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE)));
  return bytes;
}

std::uint64_t server_budget(std::uint64_t memory_limit, std::uint64_t servers,
                            std::uint64_t capacity) {
  // The process itself needs some, whatever the option says.
  return memory_limit != 0 ? std::min(memory_limit, capacity - capacity / 8)
                           : capacity / 2 / servers;
}

}  // namespace pushmesh
