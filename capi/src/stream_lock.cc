#include "stream_lock.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <vector>

namespace pushmesh::capi {
namespace {

// CU_STREAM_LEGACY, which 0 also means, and CU_STREAM_PER_THREAD.
constexpr std::uint64_t legacy_stream = 1;
constexpr std::uint64_t per_thread_stream = 2;

}  // namespace

struct StreamLock::Table {
  std::mutex mutex;
  std::condition_variable unlocked;
  std::vector<Key> locked;
};

StreamLock::Table& StreamLock::table() {
  // Never destroyed: the application's threads may outlive static destructors.
  static auto* const instance = new Table;
  return *instance;
}

StreamLock::StreamLock(const pushmesh_stream& stream)
    : key_{std::max(stream.handle, legacy_stream), stream.device,
           stream.handle == per_thread_stream ? std::this_thread::get_id() : std::thread::id()} {
  Table& all = table();
  std::unique_lock lock(all.mutex);
  all.unlocked.wait(lock, [&] { return std::ranges::count(all.locked, key_) == 0; });
  all.locked.push_back(key_);
}

StreamLock::~StreamLock() {
  Table& all = table();
  const std::scoped_lock lock(all.mutex);
  std::erase(all.locked, key_);
  all.unlocked.notify_all();
}

}  // namespace pushmesh::capi
