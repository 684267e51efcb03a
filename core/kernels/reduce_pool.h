#pragma once

#include <memory>
#include <vector>

#include "base/immovable.h"
#include "kernels/combine.h"

namespace pushmesh {

/// Shares large combinations between the caller and threads of its own, which it starts when they
/// are first needed. One thread at a time uses it. An idle pool uses no processor time.
class ReducePool : Immovable {
 public:
  /// `threads` counts the caller. The others run on `cores`, if any.
  explicit ReducePool(int threads, std::vector<int> cores = {});
  ~ReducePool();

  /// As pushmesh::combine(), with the same result. It never waits for a thread that has not
  /// started on its share.
  void combine(const Combination& work);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace pushmesh
