#include "transfer/schema.h"

#include <atomic>

namespace pushmesh {
namespace {

template <typename Fill>
void append(std::string& text, std::size_t bound, const Fill& fill) {
  const std::size_t start = text.size();
  text.resize(start + bound);
  Writer out(std::as_writable_bytes(std::span(text)).subspan(start));
  fill(out);
  text.resize(start + out.size());
}

}  // namespace

void SchemaDefinition::begin(std::size_t first_count) {
  serial_ = 0;
  text_.clear();
  append(text_, max_varint_size, [&](Writer& out) { out.varint(first_count); });
}

void SchemaDefinition::add(std::uint64_t key, const Tensor& tensor) {
  append(text_, max_varint_size + layout_bound(tensor), [&](Writer& out) {
    out.varint(key);
    out.fixed(tensor.dtype);
    out.varint(static_cast<std::uint64_t>(tensor.ndim));
    for (int axis = 1; axis < tensor.ndim; ++axis) {
      out.varint(static_cast<std::uint64_t>(tensor.shape[axis]));
    }
  });
}

SentSchemas::Name SentSchemas::look_up(SchemaDefinition& definition) {
  if (definition.text_.size() > longest_remembered_schema) {
    return {max_schemas, false};
  }
  auto entry = serials_.find(definition.text_);
  const bool known = entry != serials_.end();
  if (!known) {
    const std::size_t number = last_serial_ % max_schemas;
    if (number == texts_.size()) {
      texts_.push_back(nullptr);
      entry = serials_.try_emplace(definition.text_).first;
    } else {
      auto node = serials_.extract(*texts_[number]);
      node.key() = definition.text_;
      entry = serials_.insert(std::move(node)).position;
    }
    texts_[number] = &entry->first;
    entry->second = ++last_serial_;
  }
  definition.serial_ = entry->second;
  definition.number_ = static_cast<SchemaNumber>((entry->second - 1) % max_schemas);
  return {definition.number_, known};
}

void Schema::read(Bytes text, std::size_t most) {
  text_.assign(text.begin(), text.end());
  Reader definition(text_);
  static std::atomic<std::uint64_t> last_identity{0};
  identity_ = last_identity.fetch_add(1, std::memory_order_relaxed) + 1;
  keys_.clear();
  tensors_.clear();
  shapes_.clear();
  first_count_ = definition.varint(most);
  while (definition.left() != 0 && size() < first_count_ + most) {
    keys_.push_back(definition.varint());
    const auto dtype = definition.fixed<Dtype>();
    const auto ndim = static_cast<std::int32_t>(definition.varint(max_dimensions));
    tensors_.push_back({.device = {PUSHMESH_DEVICE_CPU, 0}, .ndim = ndim, .dtype = dtype});
    for (int axis = 0; axis < ndim; ++axis) {
      shapes_.push_back(axis == 0 ? 0 : static_cast<std::int64_t>(definition.varint()));
    }
  }
  if (definition.left() != 0 || size() < first_count_) {
    fail_malformed("a schema has the wrong number of tensors");
  }
  sizes_.assign(size(), {});
  point_at_shapes();
}

bool Schema::copy(const Schema& other) {
  identity_ = other.identity_;
  // Senders mostly define the same ones.
  if (text_ == other.text_) {
    return false;
  }
  *this = other;
  point_at_shapes();
  return true;
}

void Schema::point_at_shapes() {
  const std::int64_t* shape = shapes_.data();
  for (Tensor& tensor : tensors_) {
    tensor.shape = shape;
    shape += tensor.ndim;
  }
}

std::uint64_t Schema::resize(std::size_t index, std::uint64_t rows) {
  const Tensor& tensor = tensors_[index];
  if (tensor.ndim != 0) {
    shapes_[tensor.shape - shapes_.data()] = static_cast<std::int64_t>(rows);
  }
  sizes_[index] = {rows, checked_bytes(tensor)};
  return sizes_[index].bytes;
}

void ReceivedSchemas::define(SchemaNumber number, Bytes definition, std::size_t most,
                             Schema& schema) {
  schema.read(definition, most);
  if (number == max_schemas) {
    return;
  }
  if (number > schemas_.size() || definition.size() > longest_remembered_schema) {
    fail_malformed("a schema cannot be remembered");
  }
  (number == schemas_.size() ? schemas_.emplace_back() : schemas_[number]).assign(schema);
}

}  // namespace pushmesh
