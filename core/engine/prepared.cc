#include "engine/prepared.h"

#include <utility>

namespace pushmesh {

Prepared::Prepared(Submission submission)
    : submission_(std::move(submission)),
      name_(submission_.name),
      always_waits_(submission_.will_wait) {
  submission_.name = name_;
}

const Tensor* Prepared::keep(std::span<const Tensor> tensors) {
  Tensor* copies = keep_list(tensors.data(), tensors.size());
  for (Tensor& tensor : std::span(copies, tensors.size())) {
    checked_bytes(tensor);
    std::int64_t* shape = keep_list(tensor.shape, tensor.ndim);
    tensor.shape = shape;
    tensor.strides = keep_list(tensor.strides, tensor.ndim);
    rows_.push_back(tensor.ndim == 0 ? Variable{nullptr, 1} : Variable{shape, *shape});
  }
  return copies;
}

std::span<const std::int64_t> Prepared::keep_splits(std::span<const std::int64_t> splits) {
  const std::span copy(keep_list(splits.data(), splits.size()), splits.size());
  for (std::int64_t& split : copy) {
    splits_.push_back({&split, split});
  }
  return copy;
}

void Prepared::set_rows(std::span<const std::int64_t> rows) {
  const bool with_splits = !splits_.empty() && rows.size() == rows_.size() + splits_.size();
  if (rows.size() > 1 && rows.size() != rows_.size() && !with_splits) {
    fail(Code::invalid_argument,
         "{} numbers of rows were given, but the operation has {} tensors{}", rows.size(),
         rows_.size(), splits_.empty() ? "" : fmt::format(" and {} splits", splits_.size()));
  }
  shortened_ = true;
  const auto set = [&](const Variable& variable, std::int64_t value) {
    changed_ = std::exchange(*variable.value, value) != value || changed_;
  };
  for (std::size_t index = 0; index < rows_.size(); ++index) {
    const Variable& tensor = rows_[index];
    if (tensor.value == nullptr && tensor.prepared == 0) {
      continue;
    }
    const std::int64_t wanted = rows.size() > 1                           ? rows[index]
                                : rows.empty() || tensor.value == nullptr ? tensor.prepared
                                                                          : rows[0];
    if (wanted > tensor.prepared || wanted < (tensor.value == nullptr ? 1 : 0)) {
      fail(Code::invalid_argument, "tensor {} cannot start with {} rows: it was prepared {}", index,
           wanted,
           tensor.value == nullptr ? "with no dimensions, which counts as 1 row"
                                   : fmt::format("for 0 to {}", tensor.prepared));
    }
    if (tensor.value != nullptr) {
      set(tensor, wanted);
    }
  }
  for (std::size_t index = 0; index < splits_.size(); ++index) {
    set(splits_[index], with_splits ? rows[rows_.size() + index] : splits_[index].prepared);
  }
  shortened_ = !rows.empty();
}

}  // namespace pushmesh
