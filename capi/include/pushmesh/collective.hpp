/** @file
 * Collectives among workers, and send and receive between two; collective.h gives the rules.
 */
#ifndef PUSHMESH_COLLECTIVE_HPP
#define PUSHMESH_COLLECTIVE_HPP

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "pushmesh/collective.h"
#include "pushmesh/node.hpp"
#include "pushmesh/prepared.hpp"
#include "pushmesh/reduction.hpp"

namespace pushmesh::inline v0 {

/** Stands for any sender in recv. */
inline constexpr int any_rank = PUSHMESH_ANY_RANK;

/** The part of a Worker that talks to other workers. */
class Collectives : public detail::Owner<pushmesh_worker, pushmesh_worker_release>, public Node {
 public:
  /** Describes a group for OpOptions::group, which includes this worker. It sends nothing. */
  [[nodiscard]] Group group(const std::vector<std::int32_t>& ranks, const std::string& name = {}) {
    const char* label = name.empty() ? nullptr : detail::c_string(name);
    return Group(detail::fetch<pushmesh_group*>(pushmesh_group_create, native(), ranks.data(),
                                                ranks.size(), label));
  }

  /** Reduces in place. */
  void allreduce(const Tensor& tensor, const ReduceOptions& how = {},
                 const OpOptions& options = {}) {
    allreduce_async(tensor, how, detail::waiting(options)).get();
  }
  Pending<> allreduce_async(const Tensor& tensor, const ReduceOptions& how = {},
                            const OpOptions& options = {}) {
    return detail::submit(detail::nothing, options, pushmesh_worker_allreduce, native(),
                          detail::Argument(tensor), nullptr, detail::Recipe(how));
  }
  Prepared<> prepare_allreduce(const Tensor& tensor, const ReduceOptions& how = {},
                               const OpOptions& options = {}) {
    return Prepared(allreduce_async(tensor, how, detail::preparing(options)));
  }

  /** Reduces into `output`. */
  void allreduce(const ConstTensor& input, const Tensor& output, const ReduceOptions& how = {},
                 const OpOptions& options = {}) {
    allreduce_async(input, output, how, detail::waiting(options)).get();
  }
  Pending<> allreduce_async(const ConstTensor& input, const Tensor& output,
                            const ReduceOptions& how = {}, const OpOptions& options = {}) {
    return detail::submit(detail::nothing, options, pushmesh_worker_allreduce, native(),
                          detail::Argument(input), detail::Argument(output), detail::Recipe(how));
  }
  Prepared<> prepare_allreduce(const ConstTensor& input, const Tensor& output,
                               const ReduceOptions& how = {}, const OpOptions& options = {}) {
    return Prepared(allreduce_async(input, output, how, detail::preparing(options)));
  }

  /** Reduces into the `output` of `root`, which may be its `input`. The others need none. */
  void reduce(const ConstTensor& input, const std::optional<Tensor>& output, int root,
              const ReduceOptions& how = {}, const OpOptions& options = {}) {
    reduce_async(input, output, root, how, detail::waiting(options)).get();
  }
  Pending<> reduce_async(const ConstTensor& input, const std::optional<Tensor>& output, int root,
                         const ReduceOptions& how = {}, const OpOptions& options = {}) {
    if (!output && root == rank()) {  // In C that means in place, and `input` is const.
      throw InvalidArgument("the root of a reduce needs an output");
    }
    return detail::submit(detail::nothing, options, pushmesh_worker_reduce, native(),
                          detail::Argument(input), detail::Argument(output), root,
                          detail::Recipe(how));
  }
  Prepared<> prepare_reduce(const ConstTensor& input, const std::optional<Tensor>& output, int root,
                            const ReduceOptions& how = {}, const OpOptions& options = {}) {
    return Prepared(reduce_async(input, output, root, how, detail::preparing(options)));
  }

  /** Gives each member the next piece of the result, as large as its `output`. */
  void reduce_scatter(const ConstTensor& input, const Tensor& output, const ReduceOptions& how = {},
                      const OpOptions& options = {}) {
    reduce_scatter_async(input, output, how, detail::waiting(options)).get();
  }
  Pending<> reduce_scatter_async(const ConstTensor& input, const Tensor& output,
                                 const ReduceOptions& how = {}, const OpOptions& options = {}) {
    return detail::submit(detail::nothing, options, pushmesh_worker_reduce_scatter, native(),
                          detail::Argument(input), detail::Argument(output), detail::Recipe(how));
  }
  Prepared<> prepare_reduce_scatter(const ConstTensor& input, const Tensor& output,
                                    const ReduceOptions& how = {}, const OpOptions& options = {}) {
    return Prepared(reduce_scatter_async(input, output, how, detail::preparing(options)));
  }

  /** Copies the `tensor` of `root` into those of the others. */
  void broadcast(const Tensor& tensor, int root, const OpOptions& options = {}) {
    broadcast_async(tensor, root, detail::waiting(options)).get();
  }
  Pending<> broadcast_async(const Tensor& tensor, int root, const OpOptions& options = {}) {
    return detail::submit(detail::nothing, options, pushmesh_worker_broadcast, native(),
                          detail::Argument(tensor), root);
  }
  Prepared<> prepare_broadcast(const Tensor& tensor, int root, const OpOptions& options = {}) {
    return Prepared(broadcast_async(tensor, root, detail::preparing(options)));
  }

  /** Joins the members' rows in `output`, or without one in the result's tensor. */
  Gathered allgather(const ConstTensor& input, const std::optional<Tensor>& output = {},
                     const OpOptions& options = {}) {
    return allgather_async(input, output, detail::waiting(options)).get();
  }
  Pending<Gathered> allgather_async(const ConstTensor& input,
                                    const std::optional<Tensor>& output = {},
                                    const OpOptions& options = {}) {
    return detail::submit(detail::gathered, options, pushmesh_worker_allgather, native(),
                          detail::Argument(input), detail::Argument(output));
  }
  Prepared<Gathered> prepare_allgather(const ConstTensor& input,
                                       const std::optional<Tensor>& output = {},
                                       const OpOptions& options = {}) {
    return Prepared(allgather_async(input, output, detail::preparing(options)));
  }

  /** As allgather, but only at `root`. */
  Gathered gather(const ConstTensor& input, const std::optional<Tensor>& output, int root,
                  const OpOptions& options = {}) {
    return gather_async(input, output, root, detail::waiting(options)).get();
  }
  Pending<Gathered> gather_async(const ConstTensor& input, const std::optional<Tensor>& output,
                                 int root, const OpOptions& options = {}) {
    return detail::submit(detail::gathered, options, pushmesh_worker_gather, native(),
                          detail::Argument(input), detail::Argument(output), root);
  }
  Prepared<Gathered> prepare_gather(const ConstTensor& input, const std::optional<Tensor>& output,
                                    int root, const OpOptions& options = {}) {
    return Prepared(gather_async(input, output, root, detail::preparing(options)));
  }

  /** Fills each `output` with the next piece of the `input` of `root`. The others need none. */
  void scatter(const std::optional<ConstTensor>& input, const Tensor& output, int root,
               const OpOptions& options = {}) {
    scatter_async(input, output, root, detail::waiting(options)).get();
  }
  Pending<> scatter_async(const std::optional<ConstTensor>& input, const Tensor& output, int root,
                          const OpOptions& options = {}) {
    return detail::submit(detail::nothing, options, pushmesh_worker_scatter, native(),
                          detail::Argument(input), detail::Argument(output), root);
  }
  Prepared<> prepare_scatter(const std::optional<ConstTensor>& input, const Tensor& output,
                             int root, const OpOptions& options = {}) {
    return Prepared(scatter_async(input, output, root, detail::preparing(options)));
  }

  /** Sends member i the next `splits[i]` rows, or an equal share; otherwise as allgather. */
  Gathered alltoall(const ConstTensor& input, const std::optional<Tensor>& output = {},
                    const Dims& splits = {}, const OpOptions& options = {}) {
    return alltoall_async(input, output, splits, detail::waiting(options)).get();
  }
  Pending<Gathered> alltoall_async(const ConstTensor& input,
                                   const std::optional<Tensor>& output = {},
                                   const Dims& splits = {}, const OpOptions& options = {}) {
    return detail::submit(detail::gathered, options, pushmesh_worker_alltoall, native(),
                          detail::Argument(input), detail::Argument(output), splits.items().data(),
                          splits.items().size());
  }
  Prepared<Gathered> prepare_alltoall(const ConstTensor& input,
                                      const std::optional<Tensor>& output = {},
                                      const Dims& splits = {}, const OpOptions& options = {}) {
    return Prepared(alltoall_async(input, output, splits, detail::preparing(options)));
  }

  /** Says that this worker has run out of work, waits until all have, and returns the last. */
  int join(const OpOptions& options = {}) { return join_async(detail::waiting(options)).get(); }
  Pending<int> join_async(const OpOptions& options = {}) {
    return detail::submit(detail::last_to_join, options, pushmesh_worker_join, native());
  }

  /** Agrees on a new membership, of at least `min_workers`; see pushmesh_worker_regroup(). */
  Members regroup(int min_workers = 0, const OpOptions& options = {}) {
    return regroup_async(min_workers, detail::waiting(options)).get();
  }
  Pending<Members> regroup_async(int min_workers = 0, const OpOptions& options = {}) {
    return detail::submit(detail::members, options, pushmesh_worker_regroup, native(), min_workers);
  }

  /** Ends when a recv with the same OpOptions::tag has taken `tensor`. */
  void send(const ConstTensor& tensor, int destination, const OpOptions& options = {}) {
    send_async(tensor, destination, detail::waiting(options)).get();
  }
  Pending<> send_async(const ConstTensor& tensor, int destination, const OpOptions& options = {}) {
    return detail::submit(detail::nothing, options, pushmesh_worker_send, native(),
                          detail::Argument(tensor), destination);
  }
  Prepared<> prepare_send(const ConstTensor& tensor, int destination,
                          const OpOptions& options = {}) {
    return Prepared(send_async(tensor, destination, detail::preparing(options)));
  }

  /** Fills `tensor` from `source`, which may be `any_rank`. */
  Received recv(const Tensor& tensor, int source = any_rank, const OpOptions& options = {}) {
    return recv_async(tensor, source, detail::waiting(options)).get();
  }
  Pending<Received> recv_async(const Tensor& tensor, int source = any_rank,
                               const OpOptions& options = {}) {
    return detail::submit(detail::received, options, pushmesh_worker_recv, native(),
                          detail::Argument(tensor), source);
  }
  Prepared<Received> prepare_recv(const Tensor& tensor, int source = any_rank,
                                  const OpOptions& options = {}) {
    return Prepared(recv_async(tensor, source, detail::preparing(options)));
  }

 protected:
  explicit Collectives(pushmesh_worker* worker) noexcept
      : Owner(worker), Node(pushmesh_worker_node(worker)) {}
};

}  // namespace pushmesh::inline v0

#endif
