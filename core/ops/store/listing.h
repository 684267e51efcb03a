// Lists of tables, as nodes send them to each other.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "ops/store/declaration.h"

namespace pushmesh::store {

struct Listing {
  std::string name;
  Declaration declaration;
  std::set<std::int32_t> left;  ///< The workers that are known to have left it.
};

/// Unlike a snapshot, these keep which fields were stated.
inline constexpr std::size_t stated_declaration_size = declaration_size + 8;
void write_stated_declaration(Writer& out, const Declaration& declaration);
Declaration read_stated_declaration(Reader& in);

/// `numbers`, and then `tables`.
std::vector<std::byte> encode_listings(std::initializer_list<std::uint64_t> numbers,
                                       const std::vector<Listing>& tables);
std::vector<Listing> read_listings(Reader& in);

/// How far a synchronous table has come at one server.
struct StepCount {
  std::string table;
  std::uint64_t steps = 0;
  std::uint32_t lineage = 0;
};

std::vector<std::byte> encode_step_counts(const std::vector<StepCount>& counts);
std::vector<StepCount> read_step_counts(Reader& in);

}  // namespace pushmesh::store
