#include "ops/store/declaration.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "memory/tensor.h"
#include "ops/store/keys.h"

namespace pushmesh::store {
namespace {

constexpr std::array update_names{"assign", "add", "sgd", "adagrad", "adam"};
constexpr std::array consistency_names{"async", "sync", "bounded"};
constexpr std::array initializer_names{"constant", "uniform", "normal"};

// Sets of update rules.
constexpr unsigned sgd = 1U << PUSHMESH_UPDATE_SGD;
constexpr unsigned adagrad = 1U << PUSHMESH_UPDATE_ADAGRAD;
constexpr unsigned adam = 1U << PUSHMESH_UPDATE_ADAM;
constexpr unsigned optimizers = sgd | adagrad | adam;
constexpr unsigned any = ~0U;

constexpr double largest = std::numeric_limits<double>::max();
constexpr double below_one = 1 - std::numeric_limits<double>::epsilon() / 2;

struct Number {
  const char* name;
  double Declaration::* field;
  std::uint32_t bit;  ///< Of `stated`.
  unsigned rules;
  double least = 0;
  double most = largest;
  const char* range = "finite and not negative";
};

// In the order of the encoding.
constexpr auto numbers = std::to_array<Number>({
    {"init_mean", &Declaration::init_mean, PUSHMESH_FIELD_INIT_MEAN, any, -largest, largest,
     "finite"},
    {"init_scale", &Declaration::init_scale, PUSHMESH_FIELD_INIT_SCALE, any},
    {"learning_rate", &Declaration::learning_rate, 0, optimizers},
    {"weight_decay", &Declaration::weight_decay, PUSHMESH_FIELD_WEIGHT_DECAY, optimizers},
    {"momentum", &Declaration::momentum, PUSHMESH_FIELD_MOMENTUM, sgd, 0, 1, "from 0 to 1"},
    {"dampening", &Declaration::dampening, PUSHMESH_FIELD_DAMPENING, sgd, -largest, largest,
     "finite"},
    {"learning_rate_decay", &Declaration::learning_rate_decay, PUSHMESH_FIELD_LEARNING_RATE_DECAY,
     adagrad},
    {"initial_accumulator", &Declaration::initial_accumulator, PUSHMESH_FIELD_INITIAL_ACCUMULATOR,
     adagrad},
    {"beta1", &Declaration::beta1, PUSHMESH_FIELD_BETA1, adam, 0, below_one,
     "at least 0 and below 1"},
    {"beta2", &Declaration::beta2, PUSHMESH_FIELD_BETA2, adam, 0, below_one,
     "at least 0 and below 1"},
    {"epsilon", &Declaration::epsilon, PUSHMESH_FIELD_EPSILON, adagrad | adam},
});

struct Flag {
  const char* name;
  pushmesh_table_flag bit;
  unsigned rules;
};

constexpr auto flags = std::to_array<Flag>({
    {"dense", PUSHMESH_TABLE_DENSE, any},
    {"mean", PUSHMESH_TABLE_MEAN, ~(1U << PUSHMESH_UPDATE_ASSIGN)},
    {"maximize", PUSHMESH_TABLE_MAXIMIZE, optimizers},
    {"nesterov", PUSHMESH_TABLE_NESTEROV, sgd},
    {"amsgrad", PUSHMESH_TABLE_AMSGRAD, adam},
    {"decoupled", PUSHMESH_TABLE_DECOUPLED, adam},
});

bool among(unsigned rules, const Declaration& declaration) {
  return ((rules >> declaration.update) & 1) != 0;
}

void check_choice(const char* name, std::int32_t value, std::size_t choices) {
  if (static_cast<std::size_t>(value) >= choices) {
    fail(Code::invalid_argument, "{} is not a pushmesh_{}", value, name);
  }
}

void check_number(const Number& number, double value) {
  if (std::isnan(value) || value < number.least || value > number.most) {
    fail(Code::invalid_argument, "{} is {}, and must be {}", number.name, value, number.range);
  }
}

void check_flags(const Declaration& table) {
  std::uint32_t unknown = table.flags;
  for (const Flag& flag : flags) {
    unknown &= ~static_cast<std::uint32_t>(flag.bit);
    if (has(table, flag.bit) && !among(flag.rules, table)) {
      fail(Code::invalid_argument, "{} does not go with the update rule {}", flag.name,
           update_names[table.update]);
    }
  }
  if (unknown != 0) {
    fail(Code::invalid_argument, "unknown flags in {:#x}", table.flags);
  }
  if (has(table, PUSHMESH_TABLE_NESTEROV) && (table.momentum == 0 || table.dampening != 0)) {
    fail(Code::invalid_argument, "nesterov needs a momentum, and no dampening");
  }
}

void check_dtype(const Declaration& table) {
  const Dtype dtype = table.dtype;
  const bool wide = dtype.bits == 32 || dtype.bits == 64;
  const bool real = dtype.code == PUSHMESH_DTYPE_FLOAT && wide;
  const bool integer = dtype.code == PUSHMESH_DTYPE_INT && wide;
  const bool half = (dtype.code == PUSHMESH_DTYPE_FLOAT || dtype.code == PUSHMESH_DTYPE_BFLOAT) &&
                    dtype.bits == 16;
  if (dtype.lanes != 1 || !(real || integer || half)) {
    fail(Code::invalid_argument,
         "a table cannot hold {}, only float32, float64, float16, bfloat16, int32 or int64",
         dtype_name(dtype));
  }
  if (optimizes(table) && !real) {
    fail(Code::invalid_argument, "{} needs float32 or float64, not {}", update_names[table.update],
         dtype_name(dtype));
  }
  const double bound = std::ldexp(1, dtype.bits - 1);
  const double first = table.init_mean;
  if (integer && (table.initializer != PUSHMESH_INIT_CONSTANT || first != std::trunc(first) ||
                  first < -bound || first >= bound)) {
    fail(Code::invalid_argument, "a table of {0} must start from a constant that is an {0}",
         dtype_name(dtype));
  }
}

std::size_t slots_of(const Declaration& table) {
  switch (table.update) {
    case PUSHMESH_UPDATE_SGD:
      return table.momentum != 0 ? 1 : 0;
    case PUSHMESH_UPDATE_ADAGRAD:
      return 1;
    case PUSHMESH_UPDATE_ADAM:
      return has(table, PUSHMESH_TABLE_AMSGRAD) ? 3 : 2;
    default:
      return 0;
  }
}

/// The fields that have a use, given the table's rule, consistency and initializer.
std::uint32_t fields_in_use(const Declaration& table) {
  std::uint32_t fields = PUSHMESH_FIELD_WIDTH | PUSHMESH_FIELD_DTYPE | PUSHMESH_FIELD_UPDATE |
                         PUSHMESH_FIELD_CONSISTENCY | PUSHMESH_FIELD_INITIALIZER |
                         PUSHMESH_FIELD_COPIES;
  for (const Number& number : numbers) {
    fields |= among(number.rules, table) ? number.bit : 0;
  }
  if (table.consistency == PUSHMESH_CONSISTENCY_BOUNDED) {
    fields |= PUSHMESH_FIELD_STALENESS;
  }
  return table.initializer == PUSHMESH_INIT_CONSTANT ? fields & ~PUSHMESH_FIELD_INIT_SCALE
                                                     : fields | PUSHMESH_FIELD_SEED;
}

/// Calls `visit(bit, member)` for each field that can be stated.
template <typename Visit>
void for_each_field(const Visit& visit) {
  visit(PUSHMESH_FIELD_WIDTH, &Declaration::width);
  visit(PUSHMESH_FIELD_DTYPE, &Declaration::dtype);
  visit(PUSHMESH_FIELD_UPDATE, &Declaration::update);
  visit(PUSHMESH_FIELD_CONSISTENCY, &Declaration::consistency);
  visit(PUSHMESH_FIELD_STALENESS, &Declaration::staleness);
  visit(PUSHMESH_FIELD_INITIALIZER, &Declaration::initializer);
  visit(PUSHMESH_FIELD_SEED, &Declaration::seed);
  visit(PUSHMESH_FIELD_COPIES, &Declaration::copies);
  for (const Number& number : numbers) {
    visit(number.bit, number.field);
  }
}

bool same_value(Dtype one, Dtype other) { return same_dtype(one, other); }
bool same_value(auto one, auto other) { return one == other; }

template <typename Value>
void compare(std::string& list, const char* name, const Value& actual, const Value& wanted) {
  if (actual != wanted) {
    append_item(list, fmt::format("{} {}, not {}", name, actual, wanted), "; ");
  }
}

std::string shape_differences(const Declaration& actual, const Declaration& wanted) {
  std::string list;
  compare(list, "width", actual.width, wanted.width);
  compare(list, "dtype", dtype_name(actual.dtype), dtype_name(wanted.dtype));
  compare<std::string_view>(list, "update", update_names[actual.update],
                            update_names[wanted.update]);
  return list;
}

}  // namespace

Declaration default_declaration(std::int32_t update) {
  check_choice("update", update, update_names.size());
  const bool is_adagrad = update == PUSHMESH_UPDATE_ADAGRAD;
  return {.size = sizeof(Declaration),
          .dtype = {PUSHMESH_DTYPE_FLOAT, 32, 1},
          .update = update,
          .init_scale = 1,
          .learning_rate = is_adagrad ? 1e-2 : 1e-3,
          .beta1 = 0.9,
          .beta2 = 0.999,
          .epsilon = is_adagrad ? 1e-10 : 1e-8,
          .stated = PUSHMESH_FIELD_UPDATE,
          .copies = 1};
}

void check_table_name(std::string_view name) {
  if (name.empty() || name.size() > max_table_name) {
    fail(Code::invalid_argument, "a table's name has 1 to {} bytes, not {}", max_table_name,
         name.size());
  }
}

void check_learning_rate(double rate) {
  check_number(*std::ranges::find(numbers, &Declaration::learning_rate, &Number::field), rate);
}

void check_copies(const Declaration& declaration, std::int32_t servers) {
  if (std::cmp_greater(declaration.copies, servers)) {
    fail(Code::invalid_argument,
         "{} copies need as many servers, and this job started with {}; start more, as in "
         "`pushmesh run -s 2`",
         declaration.copies, servers);
  }
}

Declaration checked(Declaration given) {
  given.size = sizeof given;
  check_choice("update", given.update, update_names.size());
  check_choice("consistency", given.consistency, consistency_names.size());
  check_choice("initializer", given.initializer, initializer_names.size());
  const int widest = has(given, PUSHMESH_TABLE_DENSE) ? 40 : 24;
  if (given.width == 0 || given.width > std::uint64_t{1} << widest) {
    fail(Code::invalid_argument, "the width is {}, and must be from 1 to 2^{}", given.width,
         widest);
  }
  if (given.consistency != PUSHMESH_CONSISTENCY_BOUNDED) {
    given.staleness = 0;
  } else if (given.staleness < 0) {
    fail(Code::invalid_argument, "staleness is {}, and cannot be negative", given.staleness);
  }
  given.copies = std::max<std::uint64_t>(given.copies, 1);
  if (given.copies > 2) {
    fail(Code::invalid_argument, "copies is {}, and must be 1 or 2", given.copies);
  }
  if (given.initializer == PUSHMESH_INIT_CONSTANT) {
    given.seed = 0;
    given.init_scale = 0;
  }
  for (const Number& number : numbers) {
    double& value = given.*number.field;
    value = among(number.rules, given) ? value : 0;
    check_number(number, value);
  }
  check_flags(given);
  check_dtype(given);
  return given;
}

Declaration declared(const Declaration& given, std::string_view name) {
  Declaration table = checked(given);
  if (given.stated >= 2 * PUSHMESH_FIELD_COPIES || given.stated_flags >= 2U * flags.back().bit) {
    fail(Code::invalid_argument, "unknown bits in stated ({:#x}) or stated_flags ({:#x})",
         given.stated, given.stated_flags);
  }
  const Declaration defaults = default_declaration(table.update);
  for_each_field([&](std::uint32_t bit, auto field) {
    table.stated |= same_value(table.*field, defaults.*field) ? 0 : bit;
  });
  table.stated |= table.update == PUSHMESH_UPDATE_ASSIGN ? 0 : PUSHMESH_FIELD_UPDATE;
  table.stated &= fields_in_use(table);
  table.stated_flags |= table.flags;
  if ((fields_in_use(table) & ~table.stated & PUSHMESH_FIELD_SEED) != 0) {
    // 63 bits, for languages whose integers are signed.
    table.seed = mix(hash_of(name)) >> 1;
  }
  return table;
}

Declaration completed(const Declaration& declaration, const Declaration& saved) {
  Declaration table = declaration;
  const std::uint32_t inherited = fields_in_use(saved) & ~declaration.stated;
  for_each_field([&](std::uint32_t bit, auto field) {
    if ((inherited & bit) != 0) {
      table.*field = saved.*field;
    }
  });
  table.learning_rate = saved.learning_rate;
  table.flags = (table.flags & table.stated_flags) | (saved.flags & ~table.stated_flags);
  if (const std::string list = layout_differences(saved, table); !list.empty()) {
    fail(Code::mismatch, "{}", list);
  }
  try {
    return checked(table);
  } catch (const Error& error) {
    fail(Code::mismatch, "settings that the declaration does not suit: {}", error.what());
  }
}

std::string differences(const Declaration& actual, const Declaration& wanted) {
  std::string list = shape_differences(actual, wanted);
  compare<std::string_view>(list, "consistency", consistency_names[actual.consistency],
                            consistency_names[wanted.consistency]);
  compare(list, "staleness", actual.staleness, wanted.staleness);
  compare<std::string_view>(list, "initializer", initializer_names[actual.initializer],
                            initializer_names[wanted.initializer]);
  compare(list, "seed", actual.seed, wanted.seed);
  compare(list, "copies", actual.copies, wanted.copies);
  for (const Flag& flag : flags) {
    compare(list, flag.name, has(actual, flag.bit), has(wanted, flag.bit));
  }
  for (const Number& number : numbers) {
    if (among(number.rules, actual) && among(number.rules, wanted)) {
      compare(list, number.name, actual.*number.field, wanted.*number.field);
    }
  }
  return list;
}

std::string layout_differences(const Declaration& actual, const Declaration& wanted) {
  std::string list = shape_differences(actual, wanted);
  compare(list, "dense", has(actual, PUSHMESH_TABLE_DENSE), has(wanted, PUSHMESH_TABLE_DENSE));
  if (actual.update == wanted.update && slots_of(actual) != slots_of(wanted)) {
    compare(list, "momentum", actual.momentum, wanted.momentum);
    compare(list, "amsgrad", has(actual, PUSHMESH_TABLE_AMSGRAD),
            has(wanted, PUSHMESH_TABLE_AMSGRAD));
  }
  return list;
}

void write_declaration(Writer& out, const Declaration& declaration) {
  out.fixed(declaration.width);
  out.fixed(declaration.dtype);
  out.fixed(declaration.flags);
  out.fixed(declaration.update);
  out.fixed(declaration.consistency);
  out.fixed(declaration.staleness);
  out.fixed(declaration.initializer);
  out.fixed(declaration.seed);
  for (const Number& number : numbers) {
    out.fixed(std::bit_cast<std::uint64_t>(declaration.*number.field));
  }
}

Declaration read_declaration(Reader& in) {
  Declaration declaration{.width = in.fixed<std::uint64_t>(),
                          .dtype = in.fixed<Dtype>(),
                          .flags = in.fixed<std::uint32_t>(),
                          .update = in.fixed<std::int32_t>(),
                          .consistency = in.fixed<std::int32_t>(),
                          .staleness = in.fixed<std::int32_t>(),
                          .initializer = in.fixed<std::int32_t>(),
                          .seed = in.fixed<std::uint64_t>()};
  for (const Number& number : numbers) {
    declaration.*number.field = std::bit_cast<double>(in.fixed<std::uint64_t>());
  }
  return checked(declaration);
}

RowLayout::RowLayout(const Declaration& declaration) : slots(slots_of(declaration)) {
  const bool dense = has(declaration, PUSHMESH_TABLE_DENSE);
  width = dense ? std::min(declaration.width, dense_width) : declaration.width;
  dense_rows = dense ? (declaration.width + width - 1) / width : 0;
  value_bytes = width * declaration.dtype.bits / 8;
  stamped = !dense && declaration.update == PUSHMESH_UPDATE_SGD && slots != 0;
  stride = value_bytes * (1 + slots) + (stamped ? sizeof(std::uint64_t) : 0);
}

}  // namespace pushmesh::store
