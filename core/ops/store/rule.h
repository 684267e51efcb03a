// The arithmetic of the update rules, on rows as RowLayout describes them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/store/declaration.h"
#include "ops/store/progress.h"

namespace pushmesh::store {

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

}  // namespace pushmesh::store
