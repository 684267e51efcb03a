/** @file
 * How the C++ wrapper holds handles and makes calls. Only `Seconds` and `forever` are public.
 */
#ifndef PUSHMESH_DETAIL_HPP
#define PUSHMESH_DETAIL_HPP

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "pushmesh/error.hpp"
#include "pushmesh/status.h"

namespace pushmesh::inline v0 {

/** Any std::chrono duration converts to it. A time-out of zero or less has passed already. */
using Seconds = std::chrono::duration<double>;

/** No time limit. */
inline constexpr Seconds forever{std::numeric_limits<double>::infinity()};

namespace detail {

template <auto Release>
struct Releaser {
  void operator()(auto* handle) const noexcept { Release(handle); }
};

template <typename T, auto Release>
using Handle = std::unique_ptr<T, Releaser<Release>>;

/** The base of a class that owns one C handle. */
template <typename T, auto Release>
class Owner {
 public:
  /** Takes `handle` over. */
  explicit Owner(T* handle) noexcept : handle_(handle) {}

  /** The C handle, or NULL after a move. */
  [[nodiscard]] T* native() const noexcept { return handle_.get(); }

  /** Gives the C handle to the caller, and leaves this as if it had been moved from. */
  [[nodiscard]] T* detach() noexcept { return handle_.release(); }

 private:
  Handle<T, Release> handle_;
};

template <typename... Kinds>
struct Raiser;

template <pushmesh_status... Codes>
struct Raiser<ErrorOf<Codes>...> {
  [[noreturn]] static void raise(pushmesh_status status, const pushmesh_error* error) {
    // The library has no error object to give if memory has run out.
    const std::string message(pushmesh_error_code(error) == status ? pushmesh_error_message(error)
                                                                   : status_name(status));
    const auto role = static_cast<Role>(pushmesh_error_peer_role(error));
    const int rank = pushmesh_error_peer_rank(error);
    ((status == Codes ? throw ErrorOf<Codes>(message, role, rank) : void()), ...);
    throw Error(status, message, role, rank);
  }
};

/** Calls a C function and supplies its `error`. Returns false for `tolerated`; throws for others.
 */
template <typename Function, typename... Args>
bool attempt(pushmesh_status tolerated, Function function, Args... args) {
  pushmesh_error* raw = nullptr;
  const pushmesh_status status = function(args..., &raw);
  if (status == PUSHMESH_OK) {
    return true;
  }
  const Handle<pushmesh_error, pushmesh_error_release> error(raw);
  if (status == tolerated) {
    return false;
  }
  Raiser<InvalidArgument, Timeout, PeerLost, Mismatch, RemoteError, Closed, Cancelled, OutOfMemory,
         Unavailable>::raise(status, raw);
}

template <typename Function, typename... Args>
void call(Function function, Args... args) {
  attempt(PUSHMESH_OK, function, args...);
}

/** Calls a C function whose last argument before `error` is its output. */
template <typename Output, typename Function, typename... Args>
Output fetch(Function function, Args... args) {
  Output output{};
  call(function, args..., &output);
  return output;
}

/** A wait's time-out as the C API takes it. */
inline double limit(Seconds timeout) noexcept {
  return timeout == forever ? -1 : std::max(timeout.count(), 0.0);
}

inline const char* c_string(const std::string& text) {
  if (text.find('\0') != std::string::npos) {
    throw InvalidArgument("a name, option or message must not contain a NUL character");
  }
  return text.c_str();
}

/** An array whose size is fixed at run time, and that needs no heap while it is short. */
template <typename T>
class ShortArray {
 public:
  explicit ShortArray(std::size_t size = 0) : size_(size), long_(size > short_.size() ? size : 0) {}
  explicit ShortArray(std::span<const T> items) : ShortArray(items.size()) {
    std::copy(items.begin(), items.end(), data());
  }

  [[nodiscard]] T* data() noexcept { return long_.empty() ? short_.data() : long_.data(); }
  [[nodiscard]] std::span<const T> items() const noexcept {
    // A long one that has been moved from is empty.
    return size_ > short_.size() ? std::span<const T>(long_) : std::span(short_.data(), size_);
  }

 private:
  std::array<T, 4> short_{};
  std::size_t size_;
  std::vector<T> long_;
};

}  // namespace detail

}  // namespace pushmesh::inline v0

#endif
