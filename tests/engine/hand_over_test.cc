// Which thread polls, and that one always does: two engines with real threads, over shared memory.
#include <condition_variable>
#include <future>
#include <random>
#include <thread>

#include "engine/engine.h"
#include "support/failure.h"
#include "transport/link_pairs.h"

namespace pushmesh {
namespace {

using namespace std::chrono_literals;

constexpr Duration patience = 60s;

/// An engine that notes which thread delivers each number, and sends back those that ask for it.
class Listener final : public Protocol {
 public:
  enum class Type : std::uint8_t { keep, echo };

  Listener(std::int32_t rank, Duration spin) : engine(Settings{.spin = spin}, Memory()) {
    const Engine::Lock lock(engine);
    const Roster roster{.epoch = 1,
                        .workers = 2,
                        .members = {{.id = {Role::worker, 0}}, {.id = {Role::worker, 1}}}};
    engine.context().members().assemble(roster, {Role::worker, rank});
    engine.context().serve(Service::exchange, *this);
    other_ = &engine.context().peer({Role::worker, 1 - rank});
  }
  ~Listener() override { engine.close(); }

  void attach(std::unique_ptr<Link> link) {
    const Engine::Lock lock(engine);
    engine.context().attach(other_->id(), std::move(link));
  }

  /// The message leaves only when some thread of this engine polls.
  void send_soon(std::uint64_t number, Type type = Type::keep) {
    const Engine::Lock lock(engine);
    other_->send_soon(Service::exchange, type, max_varint_size,
                      [&](Writer& out) { out.varint(number); });
  }

  /// Waits in the engine. `entered` is kept under the lock that the wait then goes on to use.
  bool poll_for(std::uint64_t number, Duration limit = patience,
                std::promise<void>* entered = nullptr) {
    const Engine::Lock lock(engine);
    if (entered != nullptr) {
      entered->set_value();
    }
    return engine.wait(limit, [&] { return deliverer(number, {}) != std::thread::id(); });
  }

  /// A thread that is inside poll_for() when this returns. It gives its id, or none at a time-out.
  std::future<std::thread::id> start_waiter(std::uint64_t number, Duration limit = patience) {
    const auto entered = std::make_shared<std::promise<void>>();
    std::future<void> inside = entered->get_future();
    auto waiter = std::async(std::launch::async, [=, this] {
      return poll_for(number, limit, entered.get()) ? std::this_thread::get_id()
                                                    : std::thread::id();
    });
    inside.wait();
    const Engine::Lock lock(engine);
    return waiter;
  }

  /// Waits outside the engine. Gives no id if `number` has not come within `limit`.
  std::thread::id deliverer(std::uint64_t number, Duration limit = patience) {
    std::unique_lock lock(mutex_);
    if (limit != Duration{}) {
      delivered_.wait_for(lock, limit, [&] { return deliverers_.contains(number); });
    }
    return deliverers_.contains(number) ? deliverers_[number] : std::thread::id();
  }

 private:
  void on_message(Peer& from, std::uint8_t type, Reader body) override {
    const std::uint64_t number = body.varint();
    if (static_cast<Type>(type) == Type::echo) {
      from.send(Service::exchange, Type::keep, max_varint_size,
                [&](Writer& out) { out.varint(number); });
      return;
    }
    const std::scoped_lock lock(mutex_);
    deliverers_[number] = std::this_thread::get_id();
    delivered_.notify_all();
    ++engine.context().activity().events;
  }
  void on_departure(Peer& /*peer*/) override {}

  std::mutex mutex_;
  std::condition_variable delivered_;
  std::map<std::uint64_t, std::thread::id> deliverers_;
  Peer* other_ = nullptr;

 public:
  Engine engine;
};

/// With pollers that sleep at once, and with those that spin first.
class HandOver : public testing::TestWithParam<int> {
 protected:
  HandOver() {
    LinkPair pair = connect_over("shm");
    here.attach(std::move(pair.first));
    there.attach(std::move(pair.second));
  }

  Listener here{0, std::chrono::microseconds(GetParam())};
  Listener there{1, std::chrono::microseconds(GetParam())};
};

TEST_P(HandOver, TheBackgroundThreadPollsUntilAWaiterComesAndAgainWhenItHasLeft) {
  there.send_soon(1);
  const std::thread::id background = here.deliverer(1);
  EXPECT_NE(background, std::thread::id());
  EXPECT_NE(background, std::this_thread::get_id());

  auto waiter = here.start_waiter(2);
  there.send_soon(2);
  EXPECT_EQ(waiter.get(), here.deliverer(2));

  there.send_soon(3);
  EXPECT_EQ(here.deliverer(3), background);
}

TEST_P(HandOver, TheBackgroundThreadComesBackAfterAWaiterHasSleptForLong) {
  EXPECT_FALSE(here.poll_for(1, 50ms));
  there.send_soon(1);
  EXPECT_NE(here.deliverer(1), std::thread::id());
}

TEST_P(HandOver, ThePollerDeliversForOtherWaitersAndTheyTimeOutWithoutIt) {
  auto poller = here.start_waiter(1);
  auto follower = here.start_waiter(2);
  EXPECT_FALSE(here.poll_for(3, 5ms));
  there.send_soon(2);
  const std::thread::id followed = follower.get();
  EXPECT_NE(followed, std::thread::id());
  there.send_soon(1);
  EXPECT_EQ(poller.get(), here.deliverer(2));
}

TEST_P(HandOver, AWaiterGoesOnWhenThePollerLeaves) {
  auto poller = here.start_waiter(1);
  auto follower = here.start_waiter(2);
  there.send_soon(1);
  EXPECT_NE(poller.get(), std::thread::id());
  there.send_soon(2);
  EXPECT_NE(follower.get(), std::thread::id());
}

TEST_P(HandOver, APollerTakesUpWhatAnotherThreadLeavesForIt) {
  auto poller = here.start_waiter(1);
  here.send_soon(1, Listener::Type::echo);
  EXPECT_EQ(poller.get(), here.deliverer(1));
}

TEST_P(HandOver, NoMessageIsMissedWhileWaitersComeAndGo) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (std::uint64_t thread = 0; thread < 4; ++thread) {
    threads.emplace_back([this, thread] {
      std::mt19937_64 random(thread);
      for (std::uint64_t number = thread; number < 1200; number += 4) {
        here.send_soon(number, Listener::Type::echo);
        const bool early = here.poll_for(number, std::chrono::microseconds(random() % 3 * 20));
        ASSERT_TRUE(early || (random() % 8 == 0 ? here.deliverer(number) != std::thread::id()
                                                : here.poll_for(number)));
      }
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Spin, HandOver, testing::Values(0, 200));

}  // namespace
}  // namespace pushmesh
