#pragma once

#include <memory>
#include <utility>

#include "transport/link.h"

namespace pushmesh {

/// Counts the calls with which a link is polled or put to sleep.
class CountedLink final : public Link {
 public:
  CountedLink(std::unique_ptr<Link> link, int& polls)
      : Link(link->capabilities()), link_(std::move(link)), polls_(polls) {}

  bool progress(LinkEvents& events) override { return counted().progress(events); }
  [[nodiscard]] pollfd interest() const override { return counted().interest(); }
  bool arm() override { return counted().arm(); }
  void disarm(bool ready) override { counted().disarm(ready); }

  std::byte* begin_frame(std::size_t size) override { return link_->begin_frame(size); }
  void end_frame(std::size_t size) override { link_->end_frame(size); }
  Region expose(RegionId id, const Buffer& buffer) override { return link_->expose(id, buffer); }
  void revoke(const Region& region) noexcept override { link_->revoke(region); }
  std::uint64_t write(const Buffer& source, const Region& target, std::uint64_t offset) override {
    return link_->write(source, target, offset);
  }
  void flush() override { link_->flush(); }
  [[nodiscard]] std::uint64_t released() const override { return link_->released(); }
  bool notify(LinkWatcher& watcher) override { return link_->notify(watcher); }
  [[nodiscard]] std::shared_ptr<CompletionSource> source() const override {
    return link_->source();
  }
  void maintain() override { link_->maintain(); }
  bool try_close() noexcept override { return link_->try_close(); }
  bool close() noexcept override { return link_->close(); }

 private:
  [[nodiscard]] Link& counted() const {
    ++polls_;
    return *link_;
  }

  std::unique_ptr<Link> link_;
  int& polls_;
};

}  // namespace pushmesh
