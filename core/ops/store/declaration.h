// What a table is: its declaration, and the shape of its rows that follows from that.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "pushmesh/store.h"
#include "wire/codec.h"

namespace pushmesh::store {

using Declaration = pushmesh_table_options;

inline bool has(const Declaration& declaration, pushmesh_table_flag flag) {
  return (declaration.flags & flag) != 0;
}

inline bool optimizes(const Declaration& declaration) {
  return declaration.update >= PUSHMESH_UPDATE_SGD;
}

inline constexpr std::size_t max_table_name = 255;

/// These throw invalid_argument.
Declaration default_declaration(std::int32_t update);
void check_table_name(std::string_view name);
void check_learning_rate(double rate);
void check_copies(const Declaration& declaration, std::int32_t servers);

/// Checks `given`, and zeroes the numbers that it has no use for, so that they cannot differ.
Declaration checked(Declaration given);

/// What a worker means by `given` for the table `name`. It is checked, has all that departs from
/// the defaults marked as stated, and unless it states a seed has one that follows from the name.
Declaration declared(const Declaration& given, std::string_view name);

/// Whether a worker has opened the table, which may otherwise have come from a snapshot.
inline bool is_declared(const Declaration& declaration) { return declaration.stated != 0; }

/// What `declaration` states, and for all else and the learning rate what `saved` has. Throws
/// mismatch if those do not go together.
Declaration completed(const Declaration& declaration, const Declaration& saved);

/// "width 64, not 32", for each way in which `wanted` departs from `actual`; empty if there is
/// none.
std::string differences(const Declaration& actual, const Declaration& wanted);

/// The same for what decides the meaning of a stored row.
std::string layout_differences(const Declaration& actual, const Declaration& wanted);

/// The encoding is part of the snapshot format. It leaves out `copies`, which suit a job and not
/// the data.
inline constexpr std::size_t declaration_size = 128;
void write_declaration(Writer& out, const Declaration& declaration);
Declaration read_declaration(Reader& in);

/// A stored row is its values, then as many elements for each slot of the optimizer's state, then
/// a stamp if the table has one. A dense table is cut into rows under the keys 0, 1, 2 and so on,
/// of which the last is padded, so servers and snapshots treat both kinds of table alike.
struct RowLayout {
  static constexpr std::uint64_t dense_width = 1024;

  explicit RowLayout(const Declaration& declaration);

  std::uint64_t width;       ///< Elements.
  std::uint64_t dense_rows;  ///< 0 for a keyed table.
  std::size_t value_bytes;
  std::size_t slots;
  bool stamped;  ///< Rows say at which step they were last brought up to date; see Progress.
  std::size_t stride;
};

}  // namespace pushmesh::store
