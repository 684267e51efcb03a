#include "node/node.h"

#include "base/threads.h"
#include "cuda/support.h"
#include "node/endpoint.h"
#include "ops/pool/drain.h"
#include "ops/pool/server_pool.h"
#include "ops/store/client.h"
#include "ops/store/server.h"

namespace pushmesh {
namespace {

Memory make_memory(Role role, const Settings& settings) {
  Memory memory = cuda::make_memory(settings);
  if (role == Role::server && settings.receive_device) {
    // Now, so that a device that is not there is an error before the job is joined.
    std::ignore = memory.kind_of({PUSHMESH_DEVICE_CUDA, *settings.receive_device});
  }
  return memory;
}

}  // namespace

std::shared_ptr<Node> Node::start(Role role, const Settings& settings, std::string name) {
  if (role != Role::endpoint && settings.scheduler.empty() &&
      !(settings.timeline.empty() && settings.metrics.empty())) {
    const Log log(settings.log_level);
    log(LogLevel::warning,
        "the options timeline and metrics are ignored, since a job of one has no scheduler; start "
        "it with `pushmesh run -w 1`");
  }
  const Pinning pinning(settings);
  auto node = std::make_shared<Node>(role, settings, std::move(name));
  if (node->endpoint_) {
    node->endpoint_->listen();
  }
  close_at_exit(node);
  return node;
}

Node::Node(Role role, const Settings& settings, std::string name)
    : role_(role), engine_(settings, make_memory(role, settings)), tracing_(settings.trace) {
  if (role == Role::endpoint) {
    endpoint_ = std::make_unique<Endpoint>(engine_, std::move(name));
    ready_ = true;
    return;
  }
  startup_ = std::make_unique<Startup>(
      engine_, role,
      Startup::Events{.assembled = [this] { create_protocols(); },
                      .ended =
                          [this](const Status& outcome) {
                            startup_failure_ = outcome;
                            ready_.store(outcome.ok(), std::memory_order_release);
                          },
                      .regrouped =
                          [this](const EpochMembers& epoch_members) {
                            collectives_->epochs().on_epoch_members(epoch_members);
                            if (store_client_) {
                              store_client_->on_regroup();
                            }
                          },
                      .regrouping =
                          [this](std::int32_t rank, std::uint32_t epoch, const Status& loss) {
                            collectives_->epochs().on_regrouping(rank, epoch, loss);
                          }});
}

Node::~Node() { close(); }

void Node::create_protocols() {
  Context& context = engine_.context();
  collectives_ =
      std::make_unique<collective::Collectives>(context, [this](const control::Regroup& request) {
        store_client_->on_regrouping();
        startup_->regroup(request);
      });
  if (role_ == Role::worker) {
    client_ = std::make_unique<exchange::Client>(context);
    store_client_ = std::make_unique<store::Client>(context);
    server_pool_ = std::make_unique<pool::ServerPool>(context);
  } else {
    drain_ = std::make_unique<pool::Drain>(context);
    server_ = std::make_unique<exchange::Server>(context);
    store_server_ = std::make_unique<store::Server>(context, [this](const auto& call) {
      const Engine::Lock lock(engine_);
      call();
    });
  }
}

void Node::drain() {
  checked(drain_).begin();
  server_->drain([this] { return drain_->complete(); });
}

SumTimes Node::sum_times() {
  const SumTimes shares = collectives().executor().clock.read();
  const SumTimes tables = checked(store_server_).clock().read();
  return {shares.straggler + tables.straggler, shares.summation + tables.summation};
}

bool Node::wait_ready(Duration timeout) {
  const Engine::Lock lock(engine_);
  const bool settled = engine_.wait(
      timeout, [&] { return ready() || !startup_failure_.ok() || engine_.context().closed(); });
  if (settled && !ready()) {
    fail_unready();
  }
  engine_.context().check_open();
  return settled;
}

void Node::fail_unready() {
  engine_.context().check_open();
  if (endpoint_) {
    fail(Code::invalid_argument, "an endpoint is in no job");
  }
  if (!startup_failure_.ok()) {
    throw Error(startup_failure_);
  }
  fail(Code::invalid_argument, "this node has not joined its job yet; wait until it is ready");
}

void Node::close() noexcept {
  if (engine_.inherited()) {
    return;
  }
  const std::scoped_lock closing(close_mutex_);
  if (std::exchange(closed_, true)) {
    return;
  }
  try {
    {
      const Engine::Lock lock(engine_);
      engine_.context().begin_close();
    }
    if (endpoint_) {
      return endpoint_->close();
    }
    startup_->stop();
    engine_.close([this] { startup_->stop_linking(); });
    if (store_server_) {
      store_server_->stop();
    }
  } catch (const std::exception& error) {
    engine_.context().log()(LogLevel::error, "while closing: {}", error.what());
  }
  // Last, so that the job does not end at the scheduler while this node still has links.
  startup_.reset();
}

}  // namespace pushmesh
