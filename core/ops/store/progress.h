#pragma once

#include <cstdint>
#include <vector>

namespace pushmesh::store {

/// What steps without a gradient do to a row under SGD with momentum.
struct Drift {
  double travel = 0;  ///< The values lose their velocity times this.
  double decay = 1;   ///< Then the velocity is multiplied by this.
};

/// How far a table has come.
///
/// In torch.optim, momentum moves every row at every step, even with sparse gradients. To match it
/// at the cost of the pushed rows alone, a row is stamped with its last step and catches up when it
/// is next needed, which takes the learning rates in between.
struct Progress {
  /// Steps from `first` up to the next phase.
  struct Phase {
    std::uint64_t first;
    double learning_rate;
    double momentum;
  };

  /// After each so many steps all rows catch up, if that lets phases go. It depends on the step and
  /// not on the rows, so that servers agree.
  static constexpr std::uint64_t longest_history = 65536;

  /// Notes the rates of the step that is about to be taken.
  void record(double learning_rate, double momentum);

  /// Whether all rows are to catch up before the next step. forget() follows that.
  [[nodiscard]] bool history_full() const {
    return step % longest_history == 0 && phases.size() > 1;
  }
  void forget() { phases = {{1, phases.back().learning_rate, phases.back().momentum}}; }

  /// Over the steps after `stamp`, up to and including `step`.
  [[nodiscard]] Drift drift_since(std::uint64_t stamp, bool nesterov) const;

  std::uint64_t step = 0;
  std::vector<Phase> phases;  ///< Ascending. Only tables with stamps have any.
};

}  // namespace pushmesh::store
