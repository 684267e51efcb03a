#include "ops/store/rule.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "kernels/combine.h"

namespace pushmesh::store {
namespace {

using Factors = Rule::Factors;
using Kernel = void (*)(const Factors&, std::byte*, const std::byte*);

void assign(const Factors& factors, std::byte* row, const std::byte* pushed) {
  std::memcpy(row, pushed, factors.width * factors.dtype.bits / 8);
}

void add_any(const Factors& factors, std::byte* row, const std::byte* pushed) {
  const std::array<Term, 2> terms{{{row, factors.dtype}, {pushed, factors.dtype}}};
  combine({.terms = terms, .output = row, .dtype = factors.dtype, .count = factors.width});
}

/// Replaces each value with `update(value, gradient, column)`.
template <typename Real, typename Update>
void descend(const Factors& factors, std::byte* row, const std::byte* pushed, Update update) {
  auto* values = reinterpret_cast<Real*>(row);
  const auto* gradients = reinterpret_cast<const Real*>(pushed);
  const auto sign = static_cast<Real>(factors.sign);
  const auto decay = static_cast<Real>(factors.weight_decay);
  const std::uint64_t width = factors.width;
  for (std::uint64_t column = 0; column < width; ++column) {
    const Real value = values[column];
    values[column] = update(value, sign * gradients[column] + decay * value, column);
  }
}

template <typename Real>
Real* slot(std::byte* row, std::uint64_t width, std::size_t index) {
  return reinterpret_cast<Real*>(row) + (1 + index) * width;
}

template <typename Real>
void add(const Factors& factors, std::byte* row, const std::byte* pushed) {
  auto* values = reinterpret_cast<Real*>(row);
  std::transform(values, values + factors.width, reinterpret_cast<const Real*>(pushed), values,
                 [](Real value, Real addend) { return value + addend; });
}

template <typename Real>
void sgd(const Factors& factors, std::byte* row, const std::byte* pushed) {
  const auto rate = static_cast<Real>(factors.rate);
  descend<Real>(factors, row, pushed,
                [=](Real value, Real gradient, std::uint64_t) { return value - rate * gradient; });
}

template <typename Real>
void sgd_with_momentum(const Factors& factors, std::byte* row, const std::byte* pushed) {
  Real* velocities = slot<Real>(row, factors.width, 0);
  const auto rate = static_cast<Real>(factors.rate);
  const auto keep = static_cast<Real>(factors.keep);
  const auto take = static_cast<Real>(factors.take);
  const Real of_gradient = factors.nesterov ? 1 : 0;
  const Real of_velocity = factors.nesterov ? keep : 1;
  descend<Real>(factors, row, pushed, [=](Real value, Real gradient, std::uint64_t column) {
    const Real velocity = velocities[column] = keep * velocities[column] + take * gradient;
    return value - rate * (of_gradient * gradient + of_velocity * velocity);
  });
}

template <typename Real>
void adagrad(const Factors& factors, std::byte* row, const std::byte* pushed) {
  Real* sums = slot<Real>(row, factors.width, 0);
  const auto rate = static_cast<Real>(factors.rate);
  const auto epsilon = static_cast<Real>(factors.epsilon);
  descend<Real>(factors, row, pushed, [=](Real value, Real gradient, std::uint64_t column) {
    const Real sum = sums[column] += gradient * gradient;
    return value - rate * (gradient / (std::sqrt(sum) + epsilon));
  });
}

template <typename Real, bool amsgrad>
void adam(const Factors& factors, std::byte* row, const std::byte* pushed) {
  Real* means = slot<Real>(row, factors.width, 0);
  Real* squares = slot<Real>(row, factors.width, 1);
  Real* peaks = slot<Real>(row, factors.width, 2);
  const auto rate = static_cast<Real>(factors.rate);
  const auto shrink = static_cast<Real>(factors.shrink);
  const auto take = static_cast<Real>(factors.take);
  const auto take_square = static_cast<Real>(1 - factors.keep_squares);
  const auto epsilon = static_cast<Real>(factors.epsilon);
  descend<Real>(factors, row, pushed, [=](Real value, Real gradient, std::uint64_t column) {
    const Real mean = means[column] += take * (gradient - means[column]);
    Real square = squares[column] += take_square * (gradient * gradient - squares[column]);
    if constexpr (amsgrad) {
      const Real peak = peaks[column];
      square = peaks[column] = peak > square ? peak : square;
    }
    return shrink * value - rate * (mean / (std::sqrt(square) + epsilon));
  });
}

template <typename Real>
Kernel kernel_for(const Declaration& table) {
  switch (table.update) {
    case PUSHMESH_UPDATE_ADD:
      return table.dtype.code == PUSHMESH_DTYPE_FLOAT && table.dtype.bits == 8 * sizeof(Real)
                 ? add<Real>
                 : add_any;
    case PUSHMESH_UPDATE_SGD:
      return table.momentum == 0 ? sgd<Real> : sgd_with_momentum<Real>;
    case PUSHMESH_UPDATE_ADAGRAD:
      return adagrad<Real>;
    case PUSHMESH_UPDATE_ADAM:
      return has(table, PUSHMESH_TABLE_AMSGRAD) ? adam<Real, true> : adam<Real, false>;
    default:
      return assign;
  }
}

/// Calls `use` with a zero of the table's type.
template <typename Use>
auto with_real(const Declaration& table, const Use& use) {
  return table.dtype.bits == 64 ? use(0.0) : use(0.0F);
}

}  // namespace

Rule::Rule(const Declaration& declaration, std::uint64_t step, double learning_rate)
    : factors_{.width = RowLayout(declaration).width,
               .dtype = declaration.dtype,
               .sign = has(declaration, PUSHMESH_TABLE_MAXIMIZE) ? -1.0 : 1.0,
               .weight_decay = declaration.weight_decay,
               .shrink = 1,
               .rate = learning_rate,
               .keep = declaration.momentum,
               .take = step == 1 ? 1 : 1 - declaration.dampening,
               .keep_squares = declaration.beta2,
               .epsilon = declaration.epsilon,
               .nesterov = has(declaration, PUSHMESH_TABLE_NESTEROV)},
      kernel_(with_real(declaration,
                        [&](auto zero) { return kernel_for<decltype(zero)>(declaration); })) {
  const auto age = static_cast<double>(step);
  if (declaration.update == PUSHMESH_UPDATE_ADAGRAD) {
    factors_.rate /= 1 + (age - 1) * declaration.learning_rate_decay;
  } else if (declaration.update == PUSHMESH_UPDATE_ADAM) {
    const double correction = std::sqrt(1 - std::pow(declaration.beta2, age));
    factors_.rate *= correction / (1 - std::pow(declaration.beta1, age));
    factors_.take = 1 - declaration.beta1;
    // Adam adds epsilon after correcting the second moment, and SparseAdam before.
    factors_.epsilon *= has(declaration, PUSHMESH_TABLE_DENSE) ? correction : 1;
    if (has(declaration, PUSHMESH_TABLE_DECOUPLED)) {
      factors_.shrink = 1 - learning_rate * declaration.weight_decay;
      factors_.weight_decay = 0;
    }
  }
}

void start_state(const Declaration& declaration, std::uint64_t width, std::byte* row) {
  if (declaration.initial_accumulator != 0) {
    with_real(declaration, [&]<typename Real>(Real) {
      std::fill_n(slot<Real>(row, width, 0), width,
                  static_cast<Real>(declaration.initial_accumulator));
    });
  }
}

void coast(const Declaration& declaration, std::uint64_t width, const Drift& drift,
           const std::byte* row, std::byte* values) {
  with_real(declaration, [&]<typename Real>(Real) {
    const auto* old = reinterpret_cast<const Real*>(row);
    const auto travel = static_cast<Real>(drift.travel);
    std::transform(old, old + width, old + width, reinterpret_cast<Real*>(values),
                   [=](Real value, Real velocity) { return value - travel * velocity; });
  });
}

void slow_down(const Declaration& declaration, std::uint64_t width, const Drift& drift,
               std::byte* row) {
  with_real(declaration, [&]<typename Real>(Real) {
    Real* velocities = slot<Real>(row, width, 0);
    const auto decay = static_cast<Real>(drift.decay);
    std::transform(velocities, velocities + width, velocities,
                   [=](Real velocity) { return decay * velocity; });
  });
}

}  // namespace pushmesh::store
