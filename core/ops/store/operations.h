// What a worker can ask of the store. Each function throws, having sent nothing, if an argument is
// bad. The caller recycles the operation once it has ended.
#pragma once

#include <memory>
#include <string_view>

#include "memory/tensor.h"
#include "ops/store/client.h"

namespace pushmesh::store {

/// The keys of a dense table are null.
struct KeyedTensor {
  const Tensor* keys = nullptr;
  const Tensor* tensor = nullptr;
};

/// `kind` is push, pull or assign. A push pulls too if `pull` has a tensor.
Operation& access_rows(Client& client, std::shared_ptr<Handle> table, Kind kind, KeyedTensor push,
                       KeyedTensor pull, const Submission& submission);

/// `declaration` may be null.
Operation& open_table(Client& client, std::shared_ptr<Handle> table, const Declaration* declaration,
                      const Submission& submission);

Operation& leave_table(Client& client, std::shared_ptr<Handle> table, const Submission& submission);

Operation& query_table(Client& client, std::shared_ptr<Handle> table, const Submission& submission);

/// Null unless `operation` is a query that has succeeded.
const pushmesh_table_stats* stats_of(const Operation& operation);

Operation& save_tables(Client& client, std::string_view name, const Submission& submission);
Operation& restore_tables(Client& client, std::string_view name, const Submission& submission);
Operation& drop_table(Client& client, std::string_view name, const Submission& submission);

}  // namespace pushmesh::store
