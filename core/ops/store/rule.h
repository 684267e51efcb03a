// The arithmetic of the update rules, on rows as RowLayout describes them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/store/declaration.h"
#include "ops/store/keys.h"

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

/// One step of a table's update rule.
class Rule {
 public:
  /// Steps count from 1.
  Rule(const Declaration& declaration, std::uint64_t step, double learning_rate);

  /// `pushed` is aligned for its dtype, and is no part of `row`.
  void apply(std::byte* row, const std::byte* pushed) const { kernel_(factors_, row, pushed); }

  /// All that is the same for each row.
  struct Factors {
    std::uint64_t width;
    pushmesh_dtype dtype;
    double sign;          ///< The gradient is sign * pushed + weight_decay * value.
    double weight_decay;  ///< 0 if it is decoupled.
    double shrink;        ///< Decoupled weight decay.
    double rate;
    double keep;          ///< Of the velocity or the first moment.
    double take;          ///< Of the gradient, into that.
    double keep_squares;  ///< Of the second moment.
    double epsilon;
    bool nesterov;
  };

 private:
  Factors factors_;
  void (*kernel_)(const Factors&, std::byte*, const std::byte*);
};

/// Gives a row of zeros the optimizer's first state.
void start_state(const Declaration& declaration, std::uint64_t width, std::byte* row);

/// Writes the values that `row` has after `drift` to `values`, which may be `row`.
void coast(const Declaration& declaration, std::uint64_t width, const Drift& drift,
           const std::byte* row, std::byte* values);

/// Gives `row` the velocity that it has after `drift`.
void slow_down(const Declaration& declaration, std::uint64_t width, const Drift& drift,
               std::byte* row);

/// Writes the first values of the row under `key`. They are the same bits on every machine and in
/// every release, because a snapshot leaves out the rows that nobody has touched yet.
void initialize(const Declaration& declaration, Key key, std::uint64_t width, std::byte* values);

}  // namespace pushmesh::store
