/** @file
 * The parameter store; store.h gives the rules.
 */
#ifndef PUSHMESH_STORE_HPP
#define PUSHMESH_STORE_HPP

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "pushmesh/store.h"
#include "pushmesh/worker.hpp"

namespace pushmesh::inline v0 {

/**
 * Declares a table. Change the other fields of the C struct as needed. One that has its default
 * value counts as omitted unless it is stated: the seed then follows from the table's name, and a
 * restored table takes the field from its snapshot.
 */
struct TableOptions : pushmesh_table_options {
  /** An asynchronous keyed table of float32 zeros, with torch.optim's defaults for `rule`. */
  TableOptions(pushmesh_update rule, std::uint64_t row_width) : pushmesh_table_options{} {
    size = sizeof(pushmesh_table_options);
    detail::call(pushmesh_table_defaults, rule, this);
    width = row_width;
  }

  /** Makes a field count even with its default value, such as a seed or a weight decay of 0. */
  TableOptions& state(pushmesh_table_field field) {
    stated |= static_cast<std::uint32_t>(field);
    return *this;
  }
  /** Makes a flag count even if it is off. */
  TableOptions& state(pushmesh_table_flag flag) {
    stated_flags |= static_cast<std::uint32_t>(flag);
    return *this;
  }
};

/** A table's size and age; see pushmesh_table_stats. */
struct TableStats {
  std::uint64_t rows = 0;
  std::uint64_t bytes = 0;
  std::uint64_t step = 0;
  std::vector<std::uint64_t> server_rows{};
  std::uint64_t copies = 0;
};

namespace detail {

inline TableStats table_stats(Op& finished) {
  const pushmesh_table_stats& c = *pushmesh_op_table_stats(finished.native());
  return {c.rows, c.bytes, c.step, {c.server_rows, c.server_rows + c.server_count}, c.copies};
}

}  // namespace detail

/** A worker's handle of a table. For a dense one, keys are std::nullopt. */
class Table : public detail::Owner<pushmesh_table, pushmesh_table_release> {
 public:
  /** Opens the table `name`, and creates it if need be. Without a declaration it must exist. */
  Table(Worker& worker, const std::string& name,
        const std::optional<pushmesh_table_options>& declaration = {},
        const OpOptions& options = {})
      : Owner(open(worker, name, declaration, options)) {}

  /** Call it again after a restore, which may change all but the width, dtype and density. */
  [[nodiscard]] const pushmesh_table_options& declaration() const {
    if (native() == nullptr) {
      throw InvalidArgument("the table has been moved from");
    }
    return *pushmesh_table_describe(native());
  }

  /** The rate that pushes carry: declared, set or restored. It is 0 without an optimizer. */
  [[nodiscard]] double learning_rate() const { return pushmesh_table_learning_rate(native()); }

  /** Sets the learning rate that later pushes through this handle carry. */
  void set_learning_rate(double learning_rate) {
    detail::call(pushmesh_table_set_learning_rate, native(), learning_rate);
  }

  /** Ends when its step has been taken. */
  void push(const std::optional<ConstTensor>& keys, const ConstTensor& values,
            const OpOptions& options = {}) {
    push_async(keys, values, detail::waiting(options)).get();
  }
  Pending<> push_async(const std::optional<ConstTensor>& keys, const ConstTensor& values,
                       const OpOptions& options = {}) {
    return detail::submit(detail::nothing, options, pushmesh_table_push, native(),
                          detail::Argument(keys), detail::Argument(values));
  }

  /** Fills `output` with one row for each key. It stores nothing. */
  void pull(const std::optional<ConstTensor>& keys, const Tensor& output,
            const OpOptions& options = {}) {
    pull_async(keys, output, detail::waiting(options)).get();
  }
  Pending<> pull_async(const std::optional<ConstTensor>& keys, const Tensor& output,
                       const OpOptions& options = {}) {
    return detail::submit(detail::nothing, options, pushmesh_table_pull, native(),
                          detail::Argument(keys), detail::Argument(output));
  }

  /** Pushes and then pulls, in one trip. */
  void push_pull(const std::optional<ConstTensor>& push_keys, const ConstTensor& values,
                 const std::optional<ConstTensor>& pull_keys, const Tensor& output,
                 const OpOptions& options = {}) {
    push_pull_async(push_keys, values, pull_keys, output, detail::waiting(options)).get();
  }
  Pending<> push_pull_async(const std::optional<ConstTensor>& push_keys, const ConstTensor& values,
                            const std::optional<ConstTensor>& pull_keys, const Tensor& output,
                            const OpOptions& options = {}) {
    return detail::submit(detail::nothing, options, pushmesh_table_push_pull, native(),
                          detail::Argument(push_keys), detail::Argument(values),
                          detail::Argument(pull_keys), detail::Argument(output));
  }

  /** Replaces rows, whatever the update rule. It is no step. */
  void assign(const std::optional<ConstTensor>& keys, const ConstTensor& values,
              const OpOptions& options = {}) {
    assign_async(keys, values, detail::waiting(options)).get();
  }
  Pending<> assign_async(const std::optional<ConstTensor>& keys, const ConstTensor& values,
                         const OpOptions& options = {}) {
    return detail::submit(detail::nothing, options, pushmesh_table_assign, native(),
                          detail::Argument(keys), detail::Argument(values));
  }

  /** Says that this worker will push no more. */
  void leave(const OpOptions& options = {}) { leave_async(detail::waiting(options)).get(); }
  Pending<> leave_async(const OpOptions& options = {}) {
    return detail::submit(detail::nothing, options, pushmesh_table_leave, native());
  }

  /** Asks the servers for the table's size and age. */
  TableStats stats(const OpOptions& options = {}) {
    return stats_async(detail::waiting(options)).get();
  }
  Pending<TableStats> stats_async(const OpOptions& options = {}) {
    return detail::submit(detail::table_stats, options, pushmesh_table_query, native());
  }

 private:
  static pushmesh_table* open(Worker& worker, const std::string& name,
                              const std::optional<pushmesh_table_options>& declaration,
                              const OpOptions& options) {
    const pushmesh_op_options c = detail::native(options);
    pushmesh_table* table = nullptr;
    detail::call(pushmesh_worker_open_table, worker.native(), detail::c_string(name),
                 declaration ? &*declaration : nullptr, &table, &c, nullptr);
    return table;
  }
};

/** Removes a table, lost or not. One worker calls it, and all handles of it stop working. */
inline Pending<> drop_table_async(Worker& worker, const std::string& name,
                                  const OpOptions& options = {}) {
  return detail::submit(detail::nothing, options, pushmesh_worker_drop_table, worker.native(),
                        detail::c_string(name));
}
inline void drop_table(Worker& worker, const std::string& name, const OpOptions& options = {}) {
  drop_table_async(worker, name, detail::waiting(options)).get();
}

/** Writes a snapshot of all tables to the folder `name` in the servers' `snapshot_dir`. */
inline Pending<> save_tables_async(Worker& worker, const std::string& name,
                                   const OpOptions& options = {}) {
  return detail::submit(detail::nothing, options, pushmesh_worker_save_tables, worker.native(),
                        detail::c_string(name));
}
inline void save_tables(Worker& worker, const std::string& name, const OpOptions& options = {}) {
  save_tables_async(worker, name, detail::waiting(options)).get();
}

/** Restores the snapshot `name`. One worker calls it, while the others wait at a barrier. */
inline Pending<> restore_tables_async(Worker& worker, const std::string& name,
                                      const OpOptions& options = {}) {
  return detail::submit(detail::nothing, options, pushmesh_worker_restore_tables, worker.native(),
                        detail::c_string(name));
}
inline void restore_tables(Worker& worker, const std::string& name, const OpOptions& options = {}) {
  restore_tables_async(worker, name, detail::waiting(options)).get();
}

}  // namespace pushmesh::inline v0

#endif
