#include "engine/peer.h"

#include <utility>

#include "base/text.h"
#include "engine/context.h"
#include "transfer/preposted.h"

namespace pushmesh {

Peer::Peer(Context& context, const Member& member)
    : Channel(context.activity(), context.settings().peer_timeout),
      context_(context),
      id_(member.id),
      name_(id_.role == Role::endpoint ? "an endpoint" : to_string(member)),
      placement_(member.placement) {
  if (member.vacant || id_ == context.self()) {
    awaits_link_ = false;
    ended_ = true;
  }
  if (member.vacant) {
    left_cleanly_ = true;
    close_status_ = {Code::peer_lost, name_ + " is not in the job at present", id_};
  }
}

Peer::~Peer() {
  rendezvous_.reset();
  link_.reset();
}

void Peer::introduce(std::string name, const Placement& placement) {
  if (rendezvous_) {
    fail_malformed("it did not introduce itself first");
  }
  name_ = std::move(name);
  placement_ = placement;
}

Rendezvous& Peer::make_rendezvous() {
  const Settings& settings = context_.settings();
  const bool same_host =
      capabilities().same_host ||
      (placement_.host != 0 &&
       placement_.host == context_.members().member(context_.self()).placement.host);
  rendezvous_ = std::make_unique<Rendezvous>(
      *this, gone() ? nullptr : link_.get(), context_.memory(),
      Rendezvous::Options{.prefetch = settings.prefetch,
                          .ipc = same_host && settings.gpu_ipc && !context_.closed(),
                          .gpudirect = settings.gpudirect != GpuDirect::off,
                          .log = context_.log(),
                          .peer = name_});
  return *rendezvous_;
}

monitor::Traffic Peer::traffic() const {
  using State = monitor::Traffic::State;
  monitor::Traffic traffic{.peer = id_,
                           .transport = capabilities().transport,
                           .sent = bytes_sent_ + written(),
                           .received = bytes_received_ + landed_};
  if (gone()) {
    traffic.state = left_cleanly_ ? State::closed : State::lost;
    traffic.fate = left_cleanly_ ? "" : clip(close_status_.message(), monitor::max_sentence);
  }
  return traffic;
}

void Peer::connect() {
  if (awaits_link_ && !dialled_) {
    context_.dial(*this);
    dialled_ = true;
  }
}

void Peer::attach(std::unique_ptr<Link> link) {
  rendezvous_.reset();  // Without a link it has taken on nothing.
  Channel::attach(std::move(link));
}

[[gnu::noinline]] bool Peer::poll_further() {
  bool moved = false;
  with_link([&](Link&) {
    moved = send_backlog();
    if (moved && backlog() == 0) {
      context_.announce_room(*this);
    }
    moved = (connected_ && rendezvous_ && rendezvous_->progress()) || moved;
  });
  if (moved) {
    ++activity().traffic;
    note_spoken();
  }
  if (connected_ && !heard_goodbye()) {
    return moved;
  }
  try {
    if (wind_down()) {
      return true;
    }
  } catch (const std::bad_alloc&) {
    ++activity().events;  // Some operations may have ended.
  }
  activity().watching = true;
  return moved;
}

void Peer::tick(Duration elapsed) {
  note_own_pause(context_.now());
  with_link([&](Link& link) {
    link.maintain();
    if (rendezvous_) {
      rendezvous_->tick(elapsed);
    }
  });
  watch_liveness(elapsed, context_.now() - context_.last_tick_);
}

void Peer::say_goodbye() {
  if (rendezvous_) {
    rendezvous_->say_goodbye();
  }
  // Writes are not ordered with frames, so the other end is told how much to wait for.
  const Status& loss = context_.members().first_loss();
  send(Service::channel, Control::goodbye, max_varint_size + status_bound(loss), [&](Writer& out) {
    out.varint(written());
    write_status(out, loss);
  });
  silenced_ = true;
}

bool Peer::arm() {
  bool idle = phase_ != Phase::open;
  with_link([&](Link& link) { idle = link.arm(); });
  return idle;
}

void Peer::disarm(bool ready) {
  with_link([&](Link& link) { link.disarm(ready); });
}

[[gnu::flatten]] void Peer::on_frame(Bytes frame) {
  receive(frame, [&](Service service, std::uint8_t type, Reader body) {
    on_message(service, type, body);
  });
}

void Peer::on_message(Service service, std::uint8_t type, Reader body) {
  if (service > Service::transfer) {
    context_.protocol(service).on_message(*this, type, body);
  } else {
    on_own_message(service, type, body);
  }
}

[[gnu::noinline]] void Peer::on_own_message(Service service, std::uint8_t type, Reader body) {
  if (service == Service::transfer) {
    rendezvous().on_message(static_cast<TransferMessage>(type), body);
    if (rendezvous_->preposted().take_released()) {
      context_.announce_room(*this);
    }
  } else if (static_cast<Control>(type) == Control::heartbeat) {
    context_.tick_often_enough_for(peer_patience());
    if (!std::exchange(greeted_, true)) {
      ++activity().events;
      context_.announce_room(*this);
    }
  } else if (static_cast<Control>(type) == Control::goodbye) {
    const std::uint64_t landed = body.varint();
    passed_on_ = read_loss(body, id_, context_.self());
    final_landed_ = landed;
  } else if (static_cast<Control>(type) == Control::given_up) {
    gave_up_ = true;
  } else {
    fail_malformed("a message has an unknown type");
  }
}

std::byte* Peer::locate(RegionId id, std::uint64_t offset, std::uint64_t size) {
  // No sign of life: a link asks at every poll while it waits for the rest of a write.
  return rendezvous().locate(id, offset, size, false).data;
}

void Peer::on_landed(RegionId id, std::uint64_t size) {
  note_heard();
  landed_ += size;
  rendezvous().on_landed(id, size, PUSHMESH_PATH_GPUDIRECT);
}

/// Takes the steps of the end that need no waiting, and returns whether they were the last.
bool Peer::wind_down() {
  if (phase_ == Phase::open) {
    context_.poller_.unwatch(*this);
    connected_ = false;
    phase_ = heard_goodbye() ? Phase::flushing : Phase::closing;
  }
  if (phase_ == Phase::flushing) {
    if (!flush_devices()) {
      return false;
    }
    phase_ = Phase::closing;
  }
  // Devices first: a peer that sees the link closed takes back the memory that they copy to.
  if ((rendezvous_ && !rendezvous_->devices_quiet()) || !link_->try_close()) {
    return false;
  }
  tear_down();
  return true;
}

/// Returns whether the last bytes have landed, whatever has become of the link, or never will.
bool Peer::flush_devices() {
  bool flushed = true;
  connected_ = silenced_ = true;
  with_link([&](Link&) { flushed = !rendezvous_ || rendezvous_->flush_devices(); });
  left_cleanly_ = std::exchange(connected_, false) && flushed;
  return flushed;
}

void Peer::abandon(const Status& why, const Status& loss) {
  passed_on_ = loss;
  const std::string_view text = why.message();
  disconnect(text.starts_with(name_) ? fmt::format("it{}", text.substr(name_.size()))
                                     : std::string(text));
  left_cleanly_ = why.ok();
}

void Peer::end_if_abandoned() {
  if (!link_ && !awaits_link_ && !ended_) {
    tear_down();
  }
}

void Peer::note_own_pause(Time now) {
  if (const Duration pause = now - context_.last_tick_;
      peer_patience() > Duration{} && pause >= peer_patience() / 2) {
    own_pause_ = pause;
    own_pause_ended_ = now;
  }
}

/// Says why a link is found broken right after this node was paused. Only the peer's word is proof:
/// it may have been paused too, and have died. And one impatient peer does not speak for the job.
void Peer::blame_own_pause() {
  constexpr Duration soon = std::chrono::seconds(1);
  const Time now = context_.read_clock();
  note_own_pause(now);
  if (now > own_pause_ended_ + soon) {
    return;
  }
  const std::string pause =
      fmt::format("this node did not run for {:.3g} s", to_seconds(own_pause_));
  const bool last_worker = context_.self().role == Role::server && id_.role == Role::worker &&
                           context_.members().workers_present() == 1;
  if (gave_up_ && (last_worker || own_pause_ >= context_.settings().peer_timeout / 2)) {
    context_.note_contact(
        Contact::expelled,
        {Code::peer_lost,
         fmt::format("{}, so {} gave it up (peer_timeout); close it, and open another", pause,
                     name_),
         {Role::scheduler, 0}});
  } else if (gave_up_ || own_pause_ >= peer_patience()) {
    fault_text_ += fmt::format(", perhaps because {}", pause);
  }
}

void Peer::settle_close_status() {
  if (fault_ == Fault::link_broke && !left_cleanly_ && id_.role != Role::endpoint &&
      !context_.closed()) {
    blame_own_pause();
  }
  if (fault_ == Fault::local_error) {
    // The other end sees only a closed link, and no operation of ours may be there to say why.
    context_.log()(LogLevel::warning, "{} gives up its link to {}: {}", to_string(context_.self()),
                   name_, fault_text_);
  }
  std::string message =
      left_cleanly_ ? name_ + " has closed" : fmt::format("{} was lost: {}", name_, fault_text_);
  if (left_cleanly_ && !link_ && !fault_text_.empty()) {
    message += fmt::format(" or died, and the scheduler is gone: {}", fault_text_);
  }
  NodeId culprit = id_;
  NodeId witness = context_.self();
  if (!passed_on_.ok()) {
    message = consequence_of(passed_on_, name_, "has closed since").message();
    culprit = passed_on_.peer();
    witness = passed_on_.witness();
  }
  if (const Membership& members = context_.members(); members.contact() == Contact::expelled) {
    message = members.contact_status().message();
    culprit = members.contact_status().peer();
  }
  const bool stopped = !link_ || link_->close();
  if (rendezvous_ &&
      rendezvous_->retire_exposed_memory(stopped, fault_ != Fault::link_broke && !left_cleanly_)) {
    const std::string warning = fmt::format(
        ". {} is stopped in the middle of a write, which it finishes if it wakes: do not reuse "
        "the alloc memory or GPU memory that it was filling",
        to_string(id_));
    message += warning;
    context_.operations().amend_failures(warning);
  }
  close_status_ = Status(Code::peer_lost, std::move(message), culprit, witness);
  phase_ = Phase::gone;
  drop_messages();
  if (rendezvous_) {
    rendezvous_->close();
  }
  context_.members().note_departure(*this);
}

/// If memory runs out in the middle of this, the next call goes on from there.
void Peer::tear_down() {
  if (phase_ != Phase::gone) {
    settle_close_status();
  }
  context_.announce_departure(*this, told_);
  link_.reset();
  ended_ = true;
  context_.note_unlinked(*this);
}

}  // namespace pushmesh
