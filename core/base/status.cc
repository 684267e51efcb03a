#include "base/status.h"

#include <sys/resource.h>

#include <cerrno>
#include <new>
#include <system_error>

namespace pushmesh {

Status::Status(Code code, std::string message, NodeId peer, NodeId witness)
    : failure_(std::make_shared<const Failure>(Failure{code, std::move(message), peer, witness})) {}

void fail_system(std::string_view action, int error_number) {
  const std::string reason = std::generic_category().message(error_number);
  rlimit limit{};
  if (error_number == EMFILE && getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    fail(Code::unavailable, "{}: {} (the limit is {}; raise it with `ulimit -n`)", action, reason,
         limit.rlim_cur);
  }
  fail(error_number == ENOMEM ? Code::out_of_memory : Code::unavailable, "{}: {}", action, reason);
}

Status current_failure() {
  try {
    throw;
  } catch (const Error& error) {
    return error.status();
  } catch (const std::bad_alloc&) {
    return {Code::out_of_memory, "out of memory"};
  } catch (const std::system_error& error) {
    return {Code::unavailable, error.what()};
  } catch (const std::exception& error) {
    return {Code::internal, error.what()};
  }
}

}  // namespace pushmesh
