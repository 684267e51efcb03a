#include "cluster/bootstrap.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <span>

#include "base/launchers.h"
#include "base/network.h"
#include "base/status.h"
#include "base/text.h"
#include "base/token_file.h"
#include "cluster/keys.h"

namespace pushmesh {
namespace {

// The few parts of the ABI of libpmix.so.2 that are used, so that a build needs no PMIx.
constexpr int pmix_success = 0;
constexpr int pmix_not_found = -46;
constexpr std::uint16_t pmix_string = 3;

using Key = std::array<char, 512>;

struct Process {
  std::array<char, 256> job;
  std::uint32_t rank;
};

struct Value {
  std::uint16_t type;
  char* string;
  std::array<void*, 2> rest_of_union;
};

struct Info {
  Key key;
  std::uint32_t flags;
  Value value;
};

struct Published {
  Process publisher;
  Key key;
  Value value;
};

/// Prefers the copy that the program has loaded, since a process can be a client only once, and
/// then mpirun's own. It is never unloaded: libpmix leaves destructors of thread-local data.
void* load(const Environment& environment) {
  constexpr const char* name = "libpmix.so.2";
  constexpr int flags = RTLD_NOW | RTLD_LOCAL;
  void* library = dlopen(name, flags | RTLD_NOLOAD);
  if (const auto folder = variable(environment, "OMPI_LIBDIR_LOC");
      library == nullptr && !folder.empty()) {
    library = dlopen(fmt::format("{}/{}", folder, name).c_str(), flags);
  }
  return library == nullptr ? dlopen(name, flags) : library;
}

class PmixStore final : public BootstrapStore {
 public:
  PmixStore(void* library, const std::string& key) {
    resolve(library, init_, "PMIx_Init");
    resolve(library, finalize_, "PMIx_Finalize");
    resolve(library, publish_, "PMIx_Publish");
    resolve(library, lookup_, "PMIx_Lookup");
    resolve(library, describe_, "PMIx_Error_string");
    key.copy(key_.data(), key_.size() - 1);
    Process self{};
    check(init_(&self, nullptr, 0), "PMIx_Init");
  }

  /// mpirun fails the job if a client exits without this, and a later MPI_Init fails in a process
  /// that is still a client.
  ~PmixStore() override { finalize_(nullptr, 0); }

  std::optional<std::string> read() override {
    Published entry{.key = key_};
    const int status = lookup_(&entry, 1, nullptr, 0);
    if (status != pmix_not_found) {
      check(status, "PMIx_Lookup");
    }
    if (entry.value.type != pmix_string || entry.value.string == nullptr) {
      return std::nullopt;
    }
    const std::unique_ptr<char, decltype(&std::free)> text(entry.value.string, std::free);
    return text.get();
  }

  void post(const std::string& notice) override {
    std::string text = notice;
    const Info entry{.key = key_, .value = {.type = pmix_string, .string = text.data()}};
    check(publish_(&entry, 1), "PMIx_Publish");
  }

 private:
  template <typename Function>
  static void resolve(void* library, Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) {
      fail(Code::unavailable, "libpmix lacks {}; {}", name, name_the_scheduler);
    }
  }

  void check(int status, const char* call) const {
    if (status != pmix_success) {
      fail(Code::unavailable, "cannot meet the other processes through mpirun ({}: {}); {}", call,
           describe_(status), name_the_scheduler);
    }
  }

  Key key_{};
  int (*init_)(Process*, Info*, std::size_t) = nullptr;
  int (*finalize_)(const Info*, std::size_t) = nullptr;
  int (*publish_)(const Info*, std::size_t) = nullptr;
  int (*lookup_)(Published*, std::size_t, const Info*, std::size_t) = nullptr;
  const char* (*describe_)(int) = nullptr;
};

}  // namespace

std::unique_ptr<BootstrapStore> open_pmix(const Environment& environment, const std::string& key) {
  void* const library = load(environment);
  return library == nullptr ? nullptr : std::make_unique<PmixStore>(library, key);
}

namespace {

/// Needs no libpmix, which many builds of Open MPI 4 keep to themselves.
class FileStore final : public BootstrapStore {
 public:
  explicit FileStore(std::string path) : path_(std::move(path)) {}

  std::optional<std::string> read() override {
    std::ifstream file(path_);
    std::string notice;
    return std::getline(file, notice) ? std::optional(notice) : std::nullopt;
  }

  void post(const std::string& notice) override {
    const std::string action = "cannot write " + path_;
    std::string draft = path_ + ".XXXXXX";
    const Descriptor file(mkostemp(draft.data(), O_CLOEXEC), action);
    if (write(file.get(), notice.data(), notice.size()) != std::ssize(notice) ||
        rename(draft.c_str(), path_.c_str()) != 0) {
      fail_system(action, errno);
    }
  }

 private:
  std::string path_;
};

/// Open MPI 4 tells every rank where mpirun itself listens, and a random key. That makes a notice
/// which nobody has to post, if worker 0 is on mpirun's host.
class FixedStore final : public BootstrapStore {
 public:
  /// `uri` is like "1213661184.0;tcp://10.0.0.1,172.17.0.1:51413".
  FixedStore(std::string_view uri, std::string_view key) {
    const std::string_view rest = uri.substr(uri.find(scheme) + scheme.size());
    const std::string_view hosts = rest.substr(0, rest.find(':'));
    const std::string_view port = rest.substr(hosts.size(), rest.find(';') - hosts.size());
    for (const std::string_view host : split(hosts, ',')) {
      HostPort endpoint = parse_endpoint(fmt::format("{}{}", host, port));
      endpoint.port = port_for(endpoint.port);
      append_item(notice_, to_string(endpoint), ",");
    }
    notice_ += fmt::format(" {}", key);
  }

  [[nodiscard]] bool guesses_port() const override { return true; }
  std::optional<std::string> read() override { return notice_; }
  void post(const std::string& /*notice*/) override {}

  static constexpr std::string_view scheme = "tcp://";

 private:
  std::string notice_;
};

/// Whether nobody but this user can have put a file in `folder`.
bool is_private(const std::string& folder) {
  struct stat status{};
  return stat(folder.c_str(), &status) == 0 && status.st_uid == geteuid() &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

}  // namespace

bool on_one_host(const Environment& environment) {
  return variable(environment, "OMPI_COMM_WORLD_LOCAL_SIZE") ==
         variable(environment, "OMPI_COMM_WORLD_SIZE");
}

std::unique_ptr<BootstrapStore> open_bootstrap_store(const Environment& environment) {
  // Several jobs can share one folder and one PMIx server, but not a namespace.
  const std::string key = fmt::format("pushmesh.{}", variable(environment, "PMIX_NAMESPACE"));
  const std::string folder(variable(environment, "PMIX_SERVER_TMPDIR"));
  if (on_one_host(environment) && is_private(folder)) {
    return std::make_unique<FileStore>(folder + "/" + key);
  }
  if (auto board = open_pmix(environment, key)) {
    return board;
  }
  const char* const reason = dlerror();
  const std::string_view mpirun = variable(environment, "OMPI_MCA_orte_hnp_uri");
  const bool misplaced = variable(environment, "OMPI_COMM_WORLD_RANK") == "0" &&
                         variable(environment, "OMPI_MCA_orte_local_daemon_uri") != mpirun;
  if (mpirun.find(FixedStore::scheme) == std::string_view::npos || misplaced) {
    fail(Code::unavailable,
         "mpirun's processes find each other through libpmix, which cannot be loaded ({}); install "
         "it on every host (Debian calls it libpmix2), or {}",
         reason == nullptr ? "not found" : reason, name_the_scheduler);
  }
  return std::make_unique<FixedStore>(
      mpirun, variable(environment, "OMPI_MCA_orte_precondition_transports"));
}

namespace {

/// Readers slow down to this, since all of a large job's look-ups go to one process.
constexpr Duration longest_pause = std::chrono::milliseconds(200);

std::string random_token() {
  return fmt::format("{:016x}{:016x}", control::random_id(), control::random_id());
}

/// The notice's token is only for nodes that were given none.
void follow(std::string_view notice, const Environment& environment, Settings& settings) {
  const std::size_t space = notice.find(' ');
  const std::vector<std::string_view> addresses = split(notice.substr(0, space), ',');
  settings.scheduler = addresses.front();
  for (const std::string_view alias : std::span(addresses).subspan(1)) {
    settings.scheduler_aliases.push_back(parse_endpoint(alias).host);
  }
  if (settings.token.empty() && space != std::string::npos) {
    settings.token = notice.substr(space + 1);
  }
  load_token(environment, settings);
}

std::vector<std::string> own_addresses(const Environment& environment, const Settings& settings) {
  if (!settings.interface.empty()) {
    return {interface_address(settings.interface)};
  }
  return on_one_host(environment) ? std::vector<std::string>{"127.0.0.1"} : outward_addresses();
}

std::string notice_of(const std::vector<std::string>& hosts, std::uint16_t port,
                      const std::string& token) {
  std::string addresses;
  for (const std::string& host : hosts) {
    append_item(addresses, to_string(HostPort{host, port}), ",");
  }
  return addresses + ' ' + token;
}

std::string await_notice(BootstrapStore& board, Duration timeout, const Signal& stop) {
  const Time deadline = deadline_in(timeout);
  for (Duration pause = std::chrono::milliseconds(2);; pause = std::min(2 * pause, longest_pause)) {
    if (auto notice = board.read()) {
      return std::move(*notice);
    }
    if (Clock::now() >= deadline) {
      throw Error({Code::peer_lost,
                   fmt::format("worker 0, which runs the scheduler under mpirun, did not start "
                               "within {:g} s (join_timeout)",
                               to_seconds(timeout)),
                   {Role::worker, 0}});
    }
    stop.wait(std::min(deadline, deadline_in(pause)));
    if (stop.raised()) {
      fail(Code::closed, "this node was closed before its job had assembled");
    }
  }
}

}  // namespace

std::unique_ptr<Scheduler> meet_through_mpirun(const Environment& environment, Settings& settings,
                                               const Signal& stop) {
  const auto board = open_bootstrap_store(environment);
  settings.beacon = board->guesses_port();
  if (settings.beacon) {
    add_to_job_name(fmt::format("mpirun {:.128}", variable(environment, "PMIX_NAMESPACE")),
                    settings);
  }
  if (!settings.host_scheduler) {
    follow(await_notice(*board, settings.join_timeout, stop), environment, settings);
    return nullptr;
  }
  // A later job of the same mpirun keeps the first one's address, which others may have read.
  if (const auto notice = board->read()) {
    follow(*notice, environment, settings);
    return std::make_unique<Scheduler>(settings);
  }
  const std::string token = random_token();
  const std::vector<std::string> hosts = own_addresses(environment, settings);
  follow(notice_of(hosts, 0, token), environment, settings);
  auto scheduler = std::make_unique<Scheduler>(settings);
  board->post(notice_of(hosts, parse_endpoint(scheduler->address()).port, token));
  return scheduler;
}

}  // namespace pushmesh
