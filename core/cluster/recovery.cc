#include "cluster/recovery.h"

#include <algorithm>

namespace pushmesh::control {
namespace {

/// How long a member has that another doubts. It may be well, and only have lost one link.
constexpr Duration doubted_time = std::chrono::seconds(1);

}  // namespace

Recovery::Recovery(Roster shape, Duration now, Duration patience)
    : shape_(std::move(shape)),
      began_(now),
      patience_(std::max(patience, doubted_time)),
      ranks_(static_cast<std::size_t>(shape_.workers) + static_cast<std::size_t>(shape_.servers)) {}

void Recovery::hear(const Resume& resume) {
  for (std::size_t index = 0; index < ranks_.size(); ++index) {
    Rank& rank = ranks_[index];
    rank.known = rank.known || resume.present[index];
    rank.doubted = rank.doubted || !resume.present[index] || resume.lost[index];
    if (!resume.present[index]) {
      rank.vacant_after = std::max<std::int64_t>(rank.vacant_after, resume.arrivals);
    }
  }
}

void Recovery::excuse(NodeId id) { ranks_[shape_.index_of(id)].doubted = true; }

bool Recovery::over(const Team& team, Duration now) const {
  // Those that have come may all have been paused, and know nothing of their replacements.
  if (shape_.elastic && now - began_ < doubted_time) {
    return false;
  }
  for (std::int32_t index = 0; index < std::ssize(ranks_); ++index) {
    const Rank& rank = ranks_[index];
    if (rank.known && now - began_ < (rank.doubted ? doubted_time : patience_) &&
        team.holder(shape_.id_at(index)) == nullptr) {
      return false;
    }
  }
  return true;
}

std::vector<NodeId> Recovery::missing(const Team& team) const {
  std::vector<NodeId> ids;
  for (std::int32_t index = 0; index < std::ssize(ranks_); ++index) {
    if (!ranks_[index].doubted && team.holder(shape_.id_at(index)) == nullptr) {
      ids.push_back(shape_.id_at(index));
    }
  }
  return ids;
}

bool Recovery::given_up(const Member& member) const {
  return ranks_[shape_.index_of(member.id)].vacant_after >= member.arrival;
}

}  // namespace pushmesh::control
