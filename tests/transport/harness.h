// What tests need in place of the engine.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/status.h"
#include "memory/segment.h"
#include "transport/connector.h"
#include "transport/dialer.h"
#include "transport/link.h"

namespace pushmesh {

inline constexpr std::uint64_t kib = 1024;
inline constexpr std::uint64_t mib = 1024 * kib;

/// Only a failing test waits this long.
inline constexpr auto patience = std::chrono::seconds(30);

inline constexpr Identity worker{.job = 7, .node = {Role::worker, 3}, .incarnation = 11};
inline constexpr Identity server{.job = 7, .node = {Role::server, 0}, .incarnation = 12};

enum class Backing : std::uint8_t { ordinary, shareable };

/// Zeroed bytes at an odd address, with a margin on each side.
class Patch {
 public:
  Patch(std::uint64_t size, Backing memory);

  /// Fills the buffer with bytes that depend on the seed and on their place.
  Patch& fill(std::uint64_t seed);

  /// Compares the margins too.
  [[nodiscard]] bool equals(const Patch& other) const;
  [[nodiscard]] bool untouched() const;

  Buffer buffer;

 private:
  static constexpr std::uint64_t margin = 67;

  std::vector<std::byte> ordinary_;
  std::shared_ptr<Segment> segment_;
};

/// One end of a link, and all that has arrived there.
class End final : public LinkEvents {
 public:
  explicit End(std::unique_ptr<Link> connection) : link(std::move(connection)) {}

  bool progress() { return link->progress(*this); }
  bool try_send(std::string_view frame) const;
  Region expose(const Buffer& buffer);
  void revoke(const Region& region);

  /// Writes as much of `source` after `done` as the link takes. Returns whether that was all.
  bool try_write(const Buffer& source, const Region& target, std::uint64_t& done);
  [[nodiscard]] bool all_released() const { return link->released() == accepted_; }

  /// Sleeps as the engine does, unless there is work. Throws if nothing wakes it.
  void sleep() const;

  void on_frame(Bytes frame) override;
  std::byte* locate(RegionId id, std::uint64_t offset, std::uint64_t size) override;
  void on_landed(RegionId id, std::uint64_t size) override { landed[id] += size; }

  std::unique_ptr<Link> link;
  std::vector<std::string> frames;
  std::map<RegionId, std::uint64_t> landed;
  std::function<void()> after_frame;

 private:
  std::map<RegionId, Buffer> regions_;
  RegionId last_region_ = 0;
  std::uint64_t accepted_ = 0;
};

/// Calls `done` until it says so. Throws if it never does.
void repeat_until(const std::function<bool()>& done);

/// What `action` throws, or ok.
Status failure_of(const std::function<void()>& action);

/// Makes progress until that throws an Error.
Status progress_until_lost(End& end, const std::function<bool()>& step = {});

/// Whether poll() reports `entry` within `timeout`.
bool becomes_ready(pollfd entry, Duration timeout = patience);

std::string random_bytes(std::size_t size, std::uint64_t seed);

template <typename T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

/// Runs `action` while this process can open no descriptor.
void without_descriptors(const std::function<void()>& action);

}  // namespace pushmesh
