#include "ops/store/handles.h"

#include <utility>

#include "base/status.h"
#include "ops/store/keys.h"

namespace pushmesh::store {

Handle::Handle(std::string name) : name_(std::move(name)), id_(hash_of(name_)) {}

void Handle::check_open() const {
  if (!is_open()) {
    fail(Code::invalid_argument,
         "the table \"{}\" is not open: its opening failed or has not ended", name_);
  }
}

void Handle::check_usable() const {
  if (dropped_) {
    fail(Code::invalid_argument, "the table \"{}\" has been dropped; open it again", name_);
  }
  check_open();
}

void Handle::set_learning_rate(double rate) {
  check_open();
  if (!optimizes(declaration())) {
    fail(Code::invalid_argument, "the table \"{}\" has no optimizer, and so no learning rate",
         name_);
  }
  check_learning_rate(rate);
  learning_rate_ = rate;
  *unsent_ = rate;
}

double Handle::take_learning_rate() {
  if (*unsent_ >= 0) {
    *unsent_ = -1;
  }
  return learning_rate_;
}

void Handle::adopt(const Declaration& declaration) {
  if (declarations_.empty() || !differences(declarations_.front(), declaration).empty()) {
    declaration_.store(&declarations_.emplace_front(declaration), std::memory_order_release);
  }
  learning_rate_ = declaration.learning_rate;
}

void Handles::add(const std::shared_ptr<Handle>& handle, const Declaration& declaration) {
  Known& known = tables_[handle->id()];
  known.listing = {handle->name(), declaration};
  if (known.handles.size() == known.handles.capacity()) {
    std::erase_if(known.handles, [](const auto& each) { return each.expired(); });
  }
  known.handles.push_back(handle);
  handle->unsent_ = known.unsent;
  handle->adopt(declaration);
}

void Handles::on_restored(const Listing& table) {
  Known& known = tables_[hash_of(table.name)];
  known.listing = table;
  *known.unsent = -1;
  for (const auto& each : known.handles) {
    if (const auto handle = each.lock()) {
      handle->adopt(table.declaration);
    }
  }
}

void Handles::on_dropped(std::uint64_t table) {
  if (const auto node = tables_.extract(table)) {
    for (const auto& each : node.mapped().handles) {
      if (const auto handle = each.lock()) {
        handle->dropped_ = true;
      }
    }
  }
}

void Handles::on_left(std::uint64_t table) {
  if (const auto found = tables_.find(table); found != tables_.end()) {
    found->second.left = true;
  }
}

std::vector<Listing> Handles::listings() const {
  std::vector<Listing> all;
  all.reserve(tables_.size());
  for (const auto& [id, known] : tables_) {
    all.push_back(known.listing);
  }
  return all;
}

std::vector<std::uint64_t> Handles::left() const {
  std::vector<std::uint64_t> ids;
  for (const auto& [id, known] : tables_) {
    if (known.left) {
      ids.push_back(id);
    }
  }
  return ids;
}

std::map<std::uint64_t, double> Handles::unsent_rates() const {
  std::map<std::uint64_t, double> rates;
  for (const auto& [id, known] : tables_) {
    if (const double rate = *known.unsent; rate >= 0) {
      rates[id] = rate;
    }
  }
  return rates;
}

}  // namespace pushmesh::store
