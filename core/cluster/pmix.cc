#include "cluster/pmix.h"

#include <dlfcn.h>

#include <array>
#include <cstdint>
#include <cstdlib>

#include "base/status.h"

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

}  // namespace pushmesh
