#include "ops/store/rule.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>

#include "kernels/combine.h"

namespace pushmesh::store {

void Progress::record(double learning_rate, double momentum) {
  if (phases.empty() || phases.back().learning_rate != learning_rate ||
      phases.back().momentum != momentum) {
    phases.push_back({step + 1, learning_rate, momentum});
  }
}

Drift Progress::drift_since(std::uint64_t stamp, bool nesterov) const {
  // What is left of a velocity then no longer shows in a double, and would soon be subnormal.
  constexpr double negligible = 0x1p-64;
  Drift drift;
  auto next = std::ranges::upper_bound(phases, stamp + 1, {}, &Phase::first);
  while (stamp < step && next != phases.begin()) {
    const double momentum = (next - 1)->momentum;
    const double rate = (next - 1)->learning_rate * (nesterov ? momentum : 1);
    const std::uint64_t last = next == phases.end() ? step : (next++)->first - 1;
    const auto steps = static_cast<double>(last - stamp);
    const double power = steps == 1 ? momentum : std::pow(momentum, steps);
    drift.travel +=
        rate * drift.decay * (momentum == 1 ? steps : momentum * (1 - power) / (1 - momentum));
    drift.decay *= power;
    if (drift.decay < negligible) {
      return {drift.travel, 0};
    }
    stamp = last;
  }
  return drift;
}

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

// Only operations that IEEE 754 defines exactly are used: libm's logarithm and sine differ from one
// machine to the next.

namespace {

/// Elements that are made at a time. Even.
constexpr std::size_t batch = 64;

/// An odd multiple of 2^-23 between -1 and 1, from the top of `bits`.
float centred(std::uint32_t bits) {
  return static_cast<float>((static_cast<std::int32_t>(bits) >> 8) | 1) * 0x1p-23F;
}

/// For a normal number above 0.
float logarithm(float value) {
  // value = 2^exponent * fraction, with a fraction within a factor of sqrt(2) of 1.
  const auto bits = std::bit_cast<std::int32_t>(value);
  const std::int32_t exponent =
      (bits - std::bit_cast<std::int32_t>(std::numbers::sqrt2_v<float> / 2)) >> 23;
  const auto fraction = std::bit_cast<float>(bits - exponent * (1 << 23));
  const float ratio = (fraction - 1) / (fraction + 1);
  const float square = ratio * ratio;
  const float series = 1 + square * (1.0F / 3 + square * (1.0F / 5 + square * (1.0F / 7)));
  return static_cast<float>(exponent) * std::numbers::ln2_v<float> + 2 * ratio * series;
}

/// The Box-Muller transform. The angle is drawn from one quarter of the circle, where short series
/// suffice, and two more bits choose the quarter.
void normal_pair(std::uint32_t for_radius, std::uint32_t for_angle, float* pair) {
  const auto odd = static_cast<std::int32_t>(for_radius >> 1) | 1;
  const float radius = std::sqrt(-2 * logarithm(static_cast<float>(odd) * 0x1p-31F));
  const float angle = centred(for_angle) * (std::numbers::pi_v<float> / 4);
  const float square = angle * angle;
  const float sine =
      angle * (1 - square * (1.0F / 6 - square * (1.0F / 120 - square * (1.0F / 5040))));
  const float cosine =
      1 - square * (0.5F - square * (1.0F / 24 - square * (1.0F / 720 - square * (1.0F / 40320))));
  const auto along = std::bit_cast<std::uint32_t>(radius * cosine) ^ (for_angle << 31);
  const auto across = std::bit_cast<std::uint32_t>(radius * sine);
  const std::uint32_t swap = (along ^ across) & (0 - ((for_angle >> 1) & 1));
  pair[0] = std::bit_cast<float>(along ^ swap);
  pair[1] = std::bit_cast<float>(across ^ swap);
}

/// Draws `count` numbers, rounded up to even, and moves `stream` on.
void draw(std::int32_t initializer, std::uint64_t& stream, std::size_t count, float* numbers) {
  std::array<std::uint32_t, batch> words;
  count += count % 2;
  for (std::size_t index = 0; index < count; index += 2) {
    const std::uint64_t bits = mix(stream += golden);
    std::memcpy(&words[index], &bits, sizeof bits);
  }
  if (initializer == PUSHMESH_INIT_UNIFORM) {
    std::transform(words.data(), words.data() + count, numbers, centred);
    return;
  }
  for (std::size_t pair = 0; pair < count / 2; ++pair) {
    normal_pair(words[2 * pair], words[2 * pair + 1], numbers + 2 * pair);
  }
}

template <typename Element>
void scale(const Declaration& table, const float* numbers, std::size_t count, std::byte* output) {
  const double mean = table.init_mean;
  const double factor = table.init_scale;
  for (std::size_t index = 0; index < count; ++index) {
    const auto value = static_cast<Element>(mean + factor * numbers[index]);
    std::memcpy(output + index * sizeof value, &value, sizeof value);
  }
}

void convert(const Declaration& table, const float* numbers, std::size_t count, std::byte* output) {
  const bool integer = table.dtype.code == PUSHMESH_DTYPE_INT;
  if (table.dtype.bits == 64) {
    (integer ? scale<std::int64_t> : scale<double>)(table, numbers, count, output);
  } else if (table.dtype.bits == 32) {
    (integer ? scale<std::int32_t> : scale<float>)(table, numbers, count, output);
  } else {
    std::array<std::byte, batch * sizeof(float)> floats;
    scale<float>(table, numbers, count, floats.data());
    const Term term{floats.data(), {PUSHMESH_DTYPE_FLOAT, 32, 1}};
    combine({.terms = {&term, 1}, .output = output, .dtype = table.dtype, .count = count});
  }
}

}  // namespace

void initialize(const Declaration& declaration, Key key, std::uint64_t width, std::byte* values) {
  std::uint64_t stream = mix(mix(declaration.seed + golden) ^ mix(key));
  std::array<float, batch> numbers{};
  for (std::uint64_t column = 0; column < width; column += batch) {
    const std::size_t count = std::min<std::uint64_t>(batch, width - column);
    if (declaration.initializer != PUSHMESH_INIT_CONSTANT) {
      draw(declaration.initializer, stream, count, numbers.data());
    }
    convert(declaration, numbers.data(), count, values + column * declaration.dtype.bits / 8);
  }
}

}  // namespace pushmesh::store
