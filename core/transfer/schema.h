// What repeated messages have in common: the keys, dtypes and shapes of their tensors, all but the
// numbers of rows. A sender defines a schema once under a number, and then sends the number.
//
// A definition is, as varints, how many tensors are in the first of two lists; and then for each
// tensor its key, dtype (4 bytes), number of dimensions, and all sizes but the first.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "memory/tensor.h"
#include "wire/codec.h"

namespace pushmesh {

// A tensor's dtype and shape on the wire.

inline std::size_t layout_bound(const Tensor& tensor) {
  return sizeof(Dtype) + 1 + max_varint_size * static_cast<std::size_t>(tensor.ndim);
}

inline void write_layout(Writer& out, const Tensor& tensor) {
  out.fixed(tensor.dtype);
  out.varint(static_cast<std::uint64_t>(tensor.ndim));
  for (const std::int64_t size : shape_of(tensor)) {
    out.varint(static_cast<std::uint64_t>(size));
  }
}

/// Reads a contiguous host tensor without data, whose shape is kept in `shape`. The caller passes
/// it to checked_bytes() before it believes it.
inline Tensor read_layout(Reader& in, std::vector<std::int64_t>& shape) {
  const auto dtype = in.fixed<Dtype>();
  shape.resize(in.varint(max_dimensions));
  for (std::int64_t& size : shape) {
    size = static_cast<std::int64_t>(in.varint());
  }
  return {.device = {PUSHMESH_DEVICE_CPU, 0},
          .ndim = static_cast<std::int32_t>(shape.size()),
          .dtype = dtype,
          .shape = shape.data()};
}

using SchemaNumber = std::uint16_t;
/// How many schemas a receiver remembers for one sender. It is also the number of any whose
/// definition is too long to be remembered, which is sent each time.
inline constexpr SchemaNumber max_schemas = 1024;
inline constexpr std::size_t longest_remembered_schema = 256;

/// A definition at its sender.
class SchemaDefinition {
 public:
  void begin(std::size_t first_count);
  void add(std::uint64_t key, const Tensor& tensor);
  [[nodiscard]] Bytes bytes() const { return as_bytes(text_); }

 private:
  friend class SentSchemas;

  std::string text_;
  SchemaNumber number_ = 0;
  std::uint64_t serial_ = 0;  ///< Of its entry at `number_`, or 0 if it has to be looked up.
};

/// The schemas that one receiver remembers, as their sender knows them. The oldest makes way.
class SentSchemas {
 public:
  struct Name {
    SchemaNumber number;
    bool known;  ///< Otherwise the message must hold the definition, or the link be given up.
  };

  /// `definition` has been used with no other SentSchemas since it began.
  Name name(SchemaDefinition& definition) {
    if (definition.serial_ != 0 && last_serial_ - definition.serial_ < max_schemas) {
      return {definition.number_, true};
    }
    return look_up(definition);
  }

 private:
  Name look_up(SchemaDefinition& definition);

  std::unordered_map<std::string, std::uint64_t> serials_;
  std::vector<const std::string*> texts_;  ///< By number.
  std::uint64_t last_serial_ = 0;
};

/// A schema at its receiver, with the rows and the data of one message.
class Schema {
 public:
  /// Throws if it is malformed, or has more than `most` tensors in a list.
  void read(Bytes text, std::size_t most);
  /// Returns false, having done nothing, if it is a copy of `other` already.
  bool assign(const Schema& other) { return identity_ != other.identity_ && copy(other); }

  /// Sets the first dimension of a tensor, and returns its size. Throws if that is out of range.
  std::uint64_t set_rows(std::size_t index, std::uint64_t rows) {
    return sizes_[index].rows == rows ? sizes_[index].bytes : resize(index, rows);
  }

  [[nodiscard]] std::size_t first_count() const { return first_count_; }
  [[nodiscard]] std::size_t size() const { return keys_.size(); }
  [[nodiscard]] const std::uint64_t* keys() const { return keys_.data(); }
  /// Contiguous. Their `data` and `device` are the caller's to set.
  Tensor* tensors() { return tensors_.data(); }

 private:
  struct Size {
    std::uint64_t rows = UINT64_MAX;  ///< Until it has been checked.
    std::uint64_t bytes = 0;
  };

  bool copy(const Schema& other);
  void point_at_shapes();
  std::uint64_t resize(std::size_t index, std::uint64_t rows);

  std::uint64_t identity_ = 0;  ///< Differs for each definition that this process has read.
  std::vector<std::byte> text_;
  std::size_t first_count_ = 0;
  std::vector<std::uint64_t> keys_;
  std::vector<Tensor> tensors_;
  std::vector<Size> sizes_;
  std::vector<std::int64_t> shapes_;
};

/// The schemas that one sender has defined.
class ReceivedSchemas {
 public:
  /// Both fill `schema`, and throw if the sender has broken the rules.
  void define(SchemaNumber number, Bytes definition, std::size_t most, Schema& schema);
  /// Returns whether `schema` has changed.
  bool recall(SchemaNumber number, Schema& schema) const {
    if (number >= schemas_.size()) {
      fail_malformed("a schema has not been defined");
    }
    return schema.assign(schemas_[number]);
  }

 private:
  std::vector<Schema> schemas_;  ///< By number.
};

}  // namespace pushmesh
