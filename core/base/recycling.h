// Containers that keep their elements' own allocations, so that steady work allocates nothing.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace pushmesh {

/// A vector whose elements survive resize(), in whatever state they were left.
template <typename T>
class ReusedVector {
 public:
  void resize(std::size_t size) {
    if (size > size_ && size > items_.size()) {
      items_.resize(size);
    }
    size_ = size;
  }

  [[nodiscard]] std::size_t size() const { return size_; }
  T& operator[](std::size_t index) { return items_[index]; }
  const T& operator[](std::size_t index) const { return items_[index]; }
  T* begin() { return items_.data(); }
  T* end() { return items_.data() + size_; }
  [[nodiscard]] const T* begin() const { return items_.data(); }
  [[nodiscard]] const T* end() const { return items_.data() + size_; }

 private:
  std::vector<T> items_;
  std::size_t size_ = 0;
};

/// A bounded stock of used objects.
template <typename T>
class ObjectPool {
 public:
  ObjectPool() { stock_.reserve(most); }

  /// A used object, or else a new one made from `args`.
  template <typename... Args>
  std::unique_ptr<T> take(Args&... args) {
    if (stock_.empty()) {
      return make(args...);
    }
    std::unique_ptr<T> object = std::move(stock_.back());
    stock_.pop_back();
    return object;
  }

  /// Keeps `object`, unless there are enough or it has grown too `bulky` to be worth keeping.
  void give(std::unique_ptr<T> object, bool bulky = false) noexcept {
    if (!bulky && stock_.size() < most) {
      stock_.push_back(std::move(object));
    }
  }

 private:
  static constexpr std::size_t most = 128;

  template <typename... Args>
  [[gnu::noinline]] static std::unique_ptr<T> make(Args&... args) {
    return std::make_unique<T>(args...);
  }

  std::vector<std::unique_ptr<T>> stock_;
};

/// The same for the nodes of a map, whose keys and values stay as they were left.
template <typename Map>
class NodePool {
 public:
  NodePool() { stock_.reserve(most); }

  typename Map::node_type take() {
    if (stock_.empty()) {
      Map source;
      return source.extract(source.emplace_hint(source.end()));
    }
    typename Map::node_type node = std::move(stock_.back());
    stock_.pop_back();
    return node;
  }

  void give(typename Map::node_type node) noexcept {
    if (stock_.size() < most) {
      stock_.push_back(std::move(node));
    }
  }

 private:
  static constexpr std::size_t most = 128;
  std::vector<typename Map::node_type> stock_;
};

}  // namespace pushmesh
