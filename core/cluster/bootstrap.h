#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/descriptor.h"
#include "base/environment.h"
#include "base/immovable.h"
#include "cluster/scheduler.h"

namespace pushmesh {

/// What to do when no bootstrap store works.
inline constexpr std::string_view name_the_scheduler =
    "set PUSHMESH_SCHEDULER to a free host:port of the first host, and PUSHMESH_HOST_SCHEDULER=1";

/// A place for one line of text that only the processes of one mpirun can read. The notice stays
/// until mpirun ends, whatever becomes of the process that posted it.
class BootstrapStore : Immovable {
 public:
  virtual ~BootstrapStore() = default;

  /// The scheduler's addresses with commas between them, a space and a token; or nothing if they
  /// have not been posted yet.
  virtual std::optional<std::string> read() = 0;
  virtual void post(const std::string& notice) = 0;

  /// Whether the notice's port was worked out, and so may be taken.
  [[nodiscard]] virtual bool guesses_port() const { return false; }
};

/// Whether all of mpirun's processes are on this host.
bool on_one_host(const Environment& environment);

/// On one host, a file in mpirun's private folder; otherwise its PMIx server. Throws unavailable.
std::unique_ptr<BootstrapStore> open_bootstrap_store(const Environment& environment);

/// The notice that is published as `key` at mpirun's PMIx server. Null if libpmix cannot be loaded,
/// and then dlerror() says why. Throws unavailable.
std::unique_ptr<BootstrapStore> open_pmix(const Environment& environment, const std::string& key);

/// Sets the scheduler's addresses, and a random token if there is none, to what all of mpirun's
/// processes agree on. The node with `host_scheduler` gets the running scheduler, and the others
/// wait for its address until `join_timeout`. Throws closed when `stop` is raised.
std::unique_ptr<Scheduler> meet_through_mpirun(const Environment& environment, Settings& settings,
                                               const Signal& stop);

}  // namespace pushmesh
