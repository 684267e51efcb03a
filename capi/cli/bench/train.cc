#include "bench/train.h"

#include <unistd.h>

#include <vector>

#include "failure.h"
#include "run/process.h"

namespace pushmesh::cli {
namespace {

constexpr const char* needs_package =
    "bench train is part of the Python package: run `pip install 'pushmesh[torch]'`";

/// Its first argument is the complaint. The working folder is no place to import from.
constexpr const char* train_script = R"python(
import sys
sys.path = [folder for folder in sys.path if folder]
complaint = sys.argv.pop(1)
try:
    from pushmesh.__main__ import main
except ImportError as error:
    sys.exit("pushmesh: %s (%s: %s)" % (complaint, sys.executable, error))
main()
)python";

}  // namespace

void bench_train(const Command& arguments) {
  Command command = {"python3", "-c", train_script, needs_package, "bench", "train"};
  command.insert(command.end(), arguments.begin(), arguments.end());
  const std::vector<char*> words = pointers_to(command);
  execvp(words.front(), words.data());
  throw Failure(fmt::format("{} (python3: {})", needs_package, describe_errno(errno)));
}

}  // namespace pushmesh::cli
