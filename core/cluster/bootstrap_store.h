#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/environment.h"
#include "base/immovable.h"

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

}  // namespace pushmesh
