#include "memory/dtype.h"

#include <array>
#include <cstdint>
#include <limits>
#include <utility>

#include "base/parse.h"
#include "base/status.h"
#include "base/text.h"

namespace pushmesh {
namespace {

struct Family {
  std::string_view name;
  unsigned narrowest;  ///< The widths are the powers of two from here...
  unsigned widest;     ///< ...to here, or just this one.
};

/// Indexed by pushmesh_dtype_code.
constexpr std::array<Family, 18> families{{
    {"int", 1, 128},
    {"uint", 1, 128},
    {"float", 16, 128},
    {"opaque", 8, 128},
    {"bfloat16", 16, 16},
    {"complex", 32, 128},
    {"bool", 8, 8},
    {"float8_e3m4", 8, 8},
    {"float8_e4m3", 8, 8},
    {"float8_e4m3b11fnuz", 8, 8},
    {"float8_e4m3fn", 8, 8},
    {"float8_e4m3fnuz", 8, 8},
    {"float8_e5m2", 8, 8},
    {"float8_e5m2fnuz", 8, 8},
    {"float8_e8m0fnu", 8, 8},
    {"float6_e2m3fn", 6, 6},
    {"float6_e3m2fn", 6, 6},
    {"float4_e2m1fn", 4, 4},
}};

constexpr std::array<std::pair<std::string_view, std::string_view>, 20> short_names{{
    {"half", "float16"},      {"f16", "float16"},        {"fp16", "float16"},
    {"bf16", "bfloat16"},     {"f32", "float32"},        {"fp32", "float32"},
    {"f64", "float64"},       {"fp64", "float64"},       {"double", "float64"},
    {"fp8", "float8_e4m3fn"}, {"e4m3", "float8_e4m3fn"}, {"e5m2", "float8_e5m2"},
    {"i8", "int8"},           {"i16", "int16"},          {"i32", "int32"},
    {"i64", "int64"},         {"u8", "uint8"},           {"u16", "uint16"},
    {"u32", "uint32"},        {"u64", "uint64"},
}};

}  // namespace

bool is_known(Dtype dtype) {
  if (dtype.code >= families.size() || dtype.lanes == 0) {
    return false;
  }
  const Family& family = families[dtype.code];
  const unsigned bits = dtype.bits;
  return bits == family.widest ||
         (bits >= family.narrowest && bits < family.widest && (bits & (bits - 1)) == 0);
}

std::string dtype_name(Dtype dtype) {
  if (!is_known(dtype)) {
    return fmt::format("(code {}, bits {}, x{})", dtype.code, dtype.bits, dtype.lanes);
  }
  const Family& family = families[dtype.code];
  std::string name(family.name);
  if (family.narrowest != family.widest) {
    name += std::to_string(dtype.bits);
  }
  return dtype.lanes == 1 ? name : fmt::format("{}_x{}", name, dtype.lanes);
}

Dtype parse_dtype(std::string_view name) {
  const std::string normal = normalize(name);
  std::string_view scalar = normal;
  for (const std::string_view prefix : {"torch.", "numpy.", "np."}) {
    if (scalar.starts_with(prefix)) {
      scalar.remove_prefix(prefix.size());
    }
  }
  std::uint16_t lanes = 1;
  if (const std::size_t suffix = scalar.rfind("_x"); suffix != std::string_view::npos) {
    lanes = static_cast<std::uint16_t>(
        parse_integer(scalar.substr(suffix + 2), 1, std::numeric_limits<std::uint16_t>::max()));
    scalar = scalar.substr(0, suffix);
  }
  for (const auto& [brief, full] : short_names) {
    if (scalar == brief) {
      scalar = full;
    }
  }
  for (std::size_t code = 0; code < families.size(); ++code) {
    const Family& family = families[code];
    for (unsigned bits = family.narrowest; bits <= family.widest; bits *= 2) {
      const Dtype candidate{static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(bits), 1};
      if (scalar.starts_with(family.name) && scalar == dtype_name(candidate)) {
        return {candidate.code, candidate.bits, lanes};
      }
    }
  }
  fail(Code::invalid_argument,
       "unknown dtype \"{}\"; names look like float32, bfloat16, int64, bool or float8_e4m3fn",
       name);
}

}  // namespace pushmesh
