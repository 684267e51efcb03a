#include "cluster/bootstrap_store.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>

#include "base/descriptor.h"
#include "base/launchers.h"
#include "base/network.h"
#include "base/status.h"
#include "base/text.h"
#include "cluster/pmix.h"

namespace pushmesh {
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

}  // namespace pushmesh
