#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/immovable.h"
#include "base/status.h"
#include "memory/device_memory.h"
#include "pushmesh/queue.h"
#include "transfer/activity.h"

namespace pushmesh {

/// The ends of operations, in order, for an event loop. The engine's lock guards it.
class CompletionQueue : Immovable {
 public:
  static constexpr std::size_t max_unread = std::size_t{1} << 20;

  explicit CompletionQueue(Activity& activity) : activity_(activity) {}

  /// Throws if it is too full to be given another operation. Those that it has are never lost.
  void check_room() const;

  void push(const pushmesh_completion& completion);
  void wake();
  /// The node has closed, so the queue stays ready for good.
  void close();

  [[nodiscard]] bool ready() const { return !completions_.empty() || woken_ || closed_; }

  /// Also uses up a wake().
  std::size_t take(std::span<pushmesh_completion> out);

  /// Readable while ready(). It is made on demand, since keeping it true costs system calls.
  int descriptor();
  [[nodiscard]] bool has_descriptor() const { return signal_.has_value(); }

 private:
  void changed();

  Activity& activity_;
  std::deque<pushmesh_completion> completions_;
  std::optional<Signal> signal_;
  bool raised_ = false;
  bool woken_ = false;
  bool closed_ = false;
};

class Peer;
class Engine;
class Context;
class Prepared;

/// An operation that has waited so long is logged.
inline constexpr Duration stall_warning = std::chrono::seconds(60);

/// The options of one submission, checked.
struct Submission {
  std::int32_t priority = 0;
  std::uint64_t tag = 0;
  bool allow_short = false;
  bool will_wait = false;           ///< The caller submits nothing more before it waits.
  std::optional<Duration> timeout;  ///< The node's own if there is none.
  std::string_view name;
  std::shared_ptr<CompletionQueue> queue;
  std::uint64_t queue_tag = 0;
  std::shared_ptr<StartCondition> start;  ///< Null to start at once.
};

/// What an operation asks of a GPU.
struct DeviceUse {
  /// An exchange copies at once, and a collective in steps that depend on each other.
  enum class Pattern : std::uint8_t { other, exchange, collective };

  std::uint64_t bytes = 0;
  Pattern pattern = Pattern::other;
  bool allocates = false;  ///< Its result, whose size it learns only from its peers.
};

/// Something submitted, which ends exactly once: by itself, by its time-out, or by cancellation.
/// It ends only when neither the library nor a peer can touch its buffers any more.
class Operation : Immovable {
 public:
  virtual ~Operation();

  /// These two need no lock, and status() is valid once done() is true.
  [[nodiscard]] bool done() const { return done_.load(std::memory_order_acquire); }
  [[nodiscard]] const Status& status() const { return status_; }

  /// Starts to end it early. Peers that do not let go within `cancel_timeout` lose their links.
  void cancel(Code code, std::string_view why);

  /// Tells `queue` of the end: now, if that has come.
  void report_to(std::shared_ptr<CompletionQueue> queue, std::uint64_t tag);

  /// `push_pull "name"`.
  [[nodiscard]] std::string title() const;

  /// What a pending operation is waiting for.
  [[nodiscard]] std::string delay() const;
  /// "server 1 (gpu-7, pid 4121)": that, once it has started.
  [[nodiscard]] virtual std::string awaited() const = 0;
  /// The same for a program, as far as this node knows.
  [[nodiscard]] virtual std::vector<NodeId> awaited_nodes() const { return {}; }

  /// False while something else would log its stall, or a long wait is its purpose.
  [[nodiscard]] virtual bool logs_stall() const { return true; }

  /// False if it fails in the ordinary course of things, as a poll that times out does.
  [[nodiscard]] virtual bool logs_failure() const { return true; }

  /// A union of the pushmesh_path that it took.
  [[nodiscard]] std::uint32_t paths() const { return paths_; }

  /// Keeps `hold`, which is holding up a stream, until the operation has ended.
  void keep_until_done(std::shared_ptr<void> hold);

  /// Runs a step of submission that comes after begin(), and returns false if it threw, as it does
  /// when memory runs out. The operation is then cancelled, so abort() must bear a half-made step.
  template <typename Step>
  bool shielded(const Step& step) {
    try {
      step();
      return true;
    } catch (const std::exception&) {
      break_off();
      return false;
    }
  }

  /// Gives an operation that has ended back to its protocol.
  virtual void recycle() noexcept = 0;

  /// Keeps the node alive while the application has a handle.
  std::shared_ptr<Engine> holder;
  /// Null unless it can be started again.
  std::unique_ptr<Prepared> prepared;
  DeviceUse device_use;

  /// Whether it must not touch its tensors yet. That ends with a call of proceed(), or of abort().
  [[nodiscard]] bool gated() const { return start_ != nullptr; }
  /// Whether a graph has started it. That is ahead, on its stream, of the operations that are
  /// gated.
  [[nodiscard]] bool replayed() const;

 protected:
  Operation(Context& context, const char* verb);

  [[nodiscard]] Context& context() const { return context_; }

  void set_verb(const char* verb) { verb_ = verb; }
  /// Registers it, or throws and does not. From then on it must end, so what follows is shielded().
  void begin(const Submission& submission);

  virtual void proceed() = 0;

  void note_paths(std::uint32_t paths) { paths_ |= paths; }

  /// Records that it has failed, if this is the first cause. It goes on until finish().
  void note_failure(const Status& cause);
  /// Appends `words` to the error, if it has failed.
  void amend_failure(std::string_view words);
  [[nodiscard]] bool failed() const { return !status_.ok(); }

  /// Whether it has run, and has a result.
  [[nodiscard]] bool succeeded() const { return done() && !failed() && began_ != never; }
  /// For one that is prepared, and so has not run.
  void forget_outcome();
  void finish();

  /// Stops what can be stopped, and calls finish() now or when the buffers are free. If it runs out
  /// of memory, it is called again.
  virtual void abort() = 0;

  /// Calls give_up_on() for each peer that still holds buffers after abort().
  virtual void force() {}
  void give_up_on(Peer& peer);

 private:
  friend class OperationTable;

  void break_off();
  void on_deadline();
  void check_gate();
  void take_options(const Submission& submission);
  void tell_journal();
  void tell_others();

  Context& context_;
  const char* verb_;
  std::string name_;
  std::atomic<bool> done_{true};
  bool cancelled_ = false;
  Status status_;
  Duration timeout_{};
  Time began_;
  Time deadline_ = never;
  Time stalled_at_ = never;
  std::uint32_t paths_ = 0;
  std::shared_ptr<StartCondition> start_;
  std::vector<std::shared_ptr<void>> holds_;
  std::vector<std::pair<std::shared_ptr<CompletionQueue>, std::uint64_t>> queues_;  ///< With tags.
  std::size_t position_ = 0;  ///< In the table of pending operations.
};

}  // namespace pushmesh
