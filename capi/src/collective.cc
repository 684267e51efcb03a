#include <cstddef>

#include "ops/pool/server_pool.h"
#include "submit.h"

using namespace pushmesh;
using namespace pushmesh::capi;
using collective::Arguments;
using collective::Kind;

namespace {

collective::ReduceOptions check_reduce_options(const pushmesh_reduce_options* given) {
  constexpr std::size_t first_size = offsetof(pushmesh_reduce_options, postscale) + sizeof(double);
  const auto options = read_options(given, first_size, "pushmesh_reduce_options");
  const bool before = (options.flags & PUSHMESH_REDUCE_PRESCALE) != 0;
  const bool after = (options.flags & PUSHMESH_REDUCE_POSTSCALE) != 0;
  if (options.flags > (PUSHMESH_REDUCE_PRESCALE | PUSHMESH_REDUCE_POSTSCALE)) {
    fail(Code::invalid_argument, "unknown flags in {:#x}", options.flags);
  }
  const auto forgotten = [](bool flagged, double scale) {
    return !flagged && scale != 0 && scale != 1;
  };
  if (forgotten(before, options.prescale) || forgotten(after, options.postscale)) {
    fail(Code::invalid_argument, "a scale is given without its pushmesh_reduce_flag");
  }
  return {options.reduction, options.schedule, options.compression, before ? options.prescale : 1,
          after ? options.postscale : 1};
}

/// Gives a collective on a device its memory. The submission reports a bad argument.
void reserve(Node& node, Arguments& call, DeviceMemory& device) {
  const pushmesh_tensor* tensor = call.kind == Kind::scatter ? call.output : call.input;
  if (tensor == nullptr || tensor->device.type != PUSHMESH_DEVICE_CUDA) {
    return;
  }
  attempt([&] {
    collective::Demand demand;
    {
      const Engine::Lock lock(node.engine());
      demand = node.collectives().demand_of(call, *tensor);
    }
    call.reservation = std::make_shared<collective::Reservation>(device, demand);
  });
}

void look_up(Arguments& call, Node& node, GpuCall& gpu) {
  const Kind kind = call.kind;
  const bool at_root = call.root == node.collectives().context().self().rank;
  const bool has_output = at_root || (kind != Kind::reduce && kind != Kind::gather);
  if (at_root || kind != Kind::scatter) {
    gpu.add(call.input);
  }
  if (has_output && call.output != call.input) {
    gpu.add(call.output);
  }
  if (kind != Kind::send && kind != Kind::recv) {
    gpu.use.pattern = DeviceUse::Pattern::collective;
  }
  if (DeviceMemory* device = gpu.lookup().device()) {
    gpu.use.allocates = collective::joins_rows(kind) && has_output && call.output == nullptr;
    reserve(node, call, *device);
  }
}

/// `complete(call)` adds the arguments whose checks may throw.
template <typename Complete>
pushmesh_status submit_call(pushmesh_worker* worker, Arguments&& call,
                            const pushmesh_op_options* options, pushmesh_op** op,
                            pushmesh_error** error, const Complete& complete) {
  clear(op);
  return guarded(error, [&] {
    Node& node = *require(worker, "worker").node;
    complete(call);
    return submit(
        node.engine(), [&] { return worker->holder(); }, options, op,
        [&](GpuCall& gpu, const CheckedOptions& checked) {
          call.group = checked.group;
          look_up(call, node, gpu);
        },
        [&](CheckedOptions& checked) -> Operation& {
          collective::Collectives& collectives = node.collectives();
          call.group = std::move(checked.group);
          return checked.prepare ? collectives.prepare(call, checked.submission)
                                 : collectives.submit(call, checked.submission);
        },
        call.kind == Kind::join ? Preparable::no : Preparable::yes);
  });
}

pushmesh_status submit_call(pushmesh_worker* worker, Arguments&& call,
                            const pushmesh_reduce_options* reduce,
                            const pushmesh_op_options* options, pushmesh_op** op,
                            pushmesh_error** error) {
  return submit_call(worker, std::move(call), options, op, error, [&](Arguments& completed) {
    if (reduce != nullptr) {
      completed.reduce_options = check_reduce_options(reduce);
    }
  });
}

pushmesh_status submit_p2p(pushmesh_worker* worker, Kind kind, const pushmesh_tensor* tensor,
                           int32_t peer, const pushmesh_op_options* options, pushmesh_op** op,
                           pushmesh_error** error) {
  return submit_call(worker, {.kind = kind, .root = peer}, options, op, error,
                     [&](Arguments& call) { call.input = &require(tensor, "tensor"); });
}

}  // namespace

pushmesh_status pushmesh_group_create(pushmesh_worker* worker, const int32_t* ranks, uint64_t count,
                                      const char* name, pushmesh_group** group,
                                      pushmesh_error** error) {
  return guarded(error, [&] {
    pushmesh_group*& result = output(group, "group");
    const Engine::Lock lock(require(worker, "worker").engine());
    const Context& context = worker->node->collectives().context();
    context.check_open();
    auto members = collective::Group::create(require_list(ranks, count, "ranks"),
                                             name == nullptr ? "" : name, context.roster().workers);
    if (members->index_of(context.self().rank) < 0) {
      fail(Code::invalid_argument, "the group does not include its caller, {}",
           to_string(context.self()));
    }
    result = new pushmesh_group{worker->holder(), std::move(members)};
  });
}

void pushmesh_group_release(pushmesh_group* group) {
  if (group != nullptr && !group->engine->inherited()) {
    delete group;
  }
}

pushmesh_status pushmesh_worker_allreduce(pushmesh_worker* worker, const pushmesh_tensor* input,
                                          const pushmesh_tensor* output,
                                          const pushmesh_reduce_options* reduce,
                                          const pushmesh_op_options* options, pushmesh_op** op,
                                          pushmesh_error** error) {
  return submit_call(worker, {Kind::allreduce, input, output}, reduce, options, op, error);
}

pushmesh_status pushmesh_worker_reduce(pushmesh_worker* worker, const pushmesh_tensor* input,
                                       const pushmesh_tensor* output, int32_t root,
                                       const pushmesh_reduce_options* reduce,
                                       const pushmesh_op_options* options, pushmesh_op** op,
                                       pushmesh_error** error) {
  return submit_call(worker, {Kind::reduce, input, output, root}, reduce, options, op, error);
}

pushmesh_status pushmesh_worker_reduce_scatter(pushmesh_worker* worker,
                                               const pushmesh_tensor* input,
                                               const pushmesh_tensor* output,
                                               const pushmesh_reduce_options* reduce,
                                               const pushmesh_op_options* options, pushmesh_op** op,
                                               pushmesh_error** error) {
  return submit_call(worker, {Kind::reduce_scatter, input, output}, reduce, options, op, error);
}

pushmesh_status pushmesh_worker_broadcast(pushmesh_worker* worker, const pushmesh_tensor* tensor,
                                          int32_t root, const pushmesh_op_options* options,
                                          pushmesh_op** op, pushmesh_error** error) {
  return submit_call(worker, {Kind::broadcast, tensor, nullptr, root}, nullptr, options, op, error);
}

pushmesh_status pushmesh_worker_allgather(pushmesh_worker* worker, const pushmesh_tensor* input,
                                          const pushmesh_tensor* output,
                                          const pushmesh_op_options* options, pushmesh_op** op,
                                          pushmesh_error** error) {
  return submit_call(worker, {Kind::allgather, input, output}, nullptr, options, op, error);
}

pushmesh_status pushmesh_worker_gather(pushmesh_worker* worker, const pushmesh_tensor* input,
                                       const pushmesh_tensor* output, int32_t root,
                                       const pushmesh_op_options* options, pushmesh_op** op,
                                       pushmesh_error** error) {
  return submit_call(worker, {Kind::gather, input, output, root}, nullptr, options, op, error);
}

pushmesh_status pushmesh_worker_scatter(pushmesh_worker* worker, const pushmesh_tensor* input,
                                        const pushmesh_tensor* output, int32_t root,
                                        const pushmesh_op_options* options, pushmesh_op** op,
                                        pushmesh_error** error) {
  return submit_call(worker, {Kind::scatter, input, output, root}, nullptr, options, op, error);
}

pushmesh_status pushmesh_worker_alltoall(pushmesh_worker* worker, const pushmesh_tensor* input,
                                         const pushmesh_tensor* output, const int64_t* splits,
                                         uint64_t split_count, const pushmesh_op_options* options,
                                         pushmesh_op** op, pushmesh_error** error) {
  return submit_call(
      worker, {Kind::alltoall, input, output}, options, op, error,
      [&](Arguments& call) { call.splits = require_list(splits, split_count, "splits"); });
}

pushmesh_status pushmesh_worker_join(pushmesh_worker* worker, const pushmesh_op_options* options,
                                     pushmesh_op** op, pushmesh_error** error) {
  return submit_call(worker, {Kind::join}, nullptr, options, op, error);
}

pushmesh_status pushmesh_worker_regroup(pushmesh_worker* worker, int32_t min_workers,
                                        const pushmesh_op_options* options, pushmesh_op** op,
                                        pushmesh_error** error) {
  clear(op);
  return guarded(error, [&] {
    Node& node = *require(worker, "worker").node;
    return submit(
        node.engine(), [&] { return worker->holder(); }, options, op, no_tensors,
        [&](const CheckedOptions& checked) -> Operation& {
          if (checked.group) {
            fail(Code::invalid_argument, "regroup is for all workers, and takes no group");
          }
          return node.collectives().epochs().regroup(min_workers, checked.submission);
        });
  });
}

pushmesh_status pushmesh_worker_send(pushmesh_worker* worker, const pushmesh_tensor* tensor,
                                     int32_t destination, const pushmesh_op_options* options,
                                     pushmesh_op** op, pushmesh_error** error) {
  return submit_p2p(worker, Kind::send, tensor, destination, options, op, error);
}

pushmesh_status pushmesh_worker_recv(pushmesh_worker* worker, const pushmesh_tensor* tensor,
                                     int32_t source, const pushmesh_op_options* options,
                                     pushmesh_op** op, pushmesh_error** error) {
  return submit_p2p(worker, Kind::recv, tensor, source, options, op, error);
}

const pushmesh_result* pushmesh_op_result(const pushmesh_op* op) {
  const auto* operation = reinterpret_cast<const Operation*>(op);
  if (const auto* job = dynamic_cast<const collective::GroupOp*>(operation)) {
    return job->result();
  }
  if (const auto* watch = dynamic_cast<const pool::Watch*>(operation)) {
    return watch->result();
  }
  const auto* regroup = dynamic_cast<const collective::Regroup*>(operation);
  return regroup == nullptr ? nullptr : regroup->result();
}
