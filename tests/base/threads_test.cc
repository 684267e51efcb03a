#include "base/threads.h"

#include <gtest/gtest.h>
#include <pthread.h>

#include <csignal>

namespace pushmesh {
namespace {

bool blocked_here(int number) {
  sigset_t mask;
  pthread_sigmask(SIG_SETMASK, nullptr, &mask);
  return sigismember(&mask, number) == 1;
}

bool blocked_in_a_new_thread(int number) {
  bool blocked = false;
  start_thread("test", [&] { blocked = blocked_here(number); }).join();
  return blocked;
}

TEST(Threads, LeaveSignalsToTheApplication) {
  for (const int number : {SIGINT, SIGTERM, SIGCHLD, SIGUSR1}) {
    const bool before = blocked_here(number);
    EXPECT_TRUE(blocked_in_a_new_thread(number)) << number;
    EXPECT_EQ(blocked_here(number), before) << number;
  }
}

TEST(Threads, LetTheApplicationHandleTheirFaults) {
  for (const int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) {
    EXPECT_FALSE(blocked_in_a_new_thread(number)) << number;
  }
}

}  // namespace
}  // namespace pushmesh
