// The exchange protocol. Numbers are varints unless a type is given.
//
//   request  worker > server  RequestHeader; as its flags say, the priority (signed) and the tag,
//                             the definition of its schema (sized), and meta (sized); for each
//                             push and pull twice its rows, plus 1 if it is eager; the bytes of the
//                             eager pushes; a Region for each other pull; and unless all are eager,
//                             an Announcement, which is 0 if the pushes are.
//   cancel   worker > server  id.
//   reply    server > worker  ReplyHeader. If its code is not ok, a message (sized) and the loss
//                             behind it (engine/membership.h). Otherwise, as its flags say, meta
//                             (sized) and t2-t5 (u64); and for each pull its rows if short replies
//                             are allowed, and its bytes if it is eager.
//   credit   server > worker  credit (u32).
//
// Small tensors are eager: they travel in the message. Large pushes stay at the worker until the
// server has chosen where they go; large pulls need no such trip, since the request is their grant.
// Every request gets exactly one reply. transfer/rendezvous.h says when buffers are quiet.
//
// Between hosts the trip for a grant is worth saving, so a server offers pre-posted buffers for
// another request like the one that it answers. An offer that holds registered slots is stamped
// with the number of the next request that the server expects. An earlier request might be waiting
// for those slots, so the worker uses it only if none from that number on has pushed its keys.
#pragma once

#include <cstdint>
#include <span>

#include "base/status.h"
#include "transfer/schema.h"

namespace pushmesh::exchange {

enum class Message : std::uint8_t { request, cancel, reply, credit };

struct RequestHeader {
  std::uint32_t id;
  SchemaNumber schema;
  std::uint16_t flags;
};

struct ReplyHeader {
  std::uint32_t id;
  std::uint32_t credit;
  Code code;
  std::uint8_t flags;  ///< The request's flag_allow_short and flag_traced, and flag_meta.
  std::uint16_t unused;
};

inline constexpr std::uint16_t flag_allow_short = 1;
inline constexpr std::uint16_t flag_traced = 2;
inline constexpr std::uint16_t flag_labelled = 4;  ///< Its priority or its tag is not 0.
inline constexpr std::uint16_t flag_defines = 8;
inline constexpr std::uint16_t flag_meta = 16;

inline constexpr std::uint64_t max_tensors = 65536;
inline constexpr std::uint64_t max_meta = std::uint64_t{16} << 20;
/// A server hands out no request of a worker that has yet to read more than this of its replies.
inline constexpr std::size_t max_unread_replies = std::size_t{64} << 20;
/// Room for all that a message holds besides its tensors, schema and metadata.
inline constexpr std::size_t fixed_bound = 10 * max_varint_size;

/// Flow control for the requests to one server, which may have to keep them. Both ends keep the
/// same account; the server's is never above the worker's. No other message takes credit, so none
/// waits behind requests.
class CreditWindow {
 public:
  static constexpr std::uint64_t size = std::uint64_t{4} << 20;

  /// What a message costs: its bytes, and roughly what its receiver needs to keep track of it.
  static constexpr std::uint64_t cost(std::uint64_t message_size) { return message_size + 512; }

  /// Any message fits a window that is not full, so none can be too large ever to be sent.
  [[nodiscard]] bool open() const { return used_ < size; }
  void charge(std::uint64_t credit) { used_ += credit; }
  void refund(std::uint64_t credit) {
    if (credit > used_) {
      fail_malformed("more credit was returned than was taken");
    }
    used_ -= credit;
  }

 private:
  std::uint64_t used_ = 0;
};

// Callers' lists, checked against those limits.

inline std::span<const Tensor> checked_tensors(const Tensor* tensors, std::uint64_t count,
                                               const char* role) {
  if (count > max_tensors) {
    fail(Code::invalid_argument, "{} {} tensors; the limit is {}", count, role, max_tensors);
  }
  if (tensors == nullptr && count != 0) {
    fail(Code::invalid_argument, "{} {} tensors, but the list is null", count, role);
  }
  return {tensors, count};
}

inline Bytes checked_meta(const void* meta, std::uint64_t size) {
  if (size > max_meta) {
    fail(Code::invalid_argument, "{} bytes of metadata; the limit is {}, so send it as a tensor",
         size, max_meta);
  }
  if (meta == nullptr && size != 0) {
    fail(Code::invalid_argument, "{} bytes of metadata, but the pointer is null", size);
  }
  return {static_cast<const std::byte*>(meta), size};
}

}  // namespace pushmesh::exchange
