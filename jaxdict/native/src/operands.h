// Checked views of a call's buffers. Kernels reach memory only through these.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <type_traits>
#include <vector>

namespace jaxdict {

using Index = std::int64_t;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// One of XLA's buffers. Its own class would bring its large headers into every unit.
struct Buffer {
  enum Type { kFloat, kDouble, kInt32, kBool, kOther };
  Type type;
  void* data;
  std::vector<Index> shape;
};

// The size of an axis counted from the end: 1 is the last.
inline Index extent(const Buffer& buffer, std::size_t from_end) {
  require(buffer.shape.size() >= from_end, "an operand has too few axes");
  return buffer.shape[buffer.shape.size() - from_end];
}

// One block of values for each item of work. Items share a block along broadcast axes.
template <class T>
struct Operand {
  struct Axis {
    Index items_per_step, size, stride;
  };
  T* data = nullptr;
  Index stride = 0;        // Of one item, when nothing is broadcast.
  std::vector<Axis> axes;  // The axes that are not broadcast, when some are.

  explicit operator bool() const { return data != nullptr; }

  T* operator[](Index item) const {
    Index offset = item * stride;
    for (const Axis& axis : axes) offset += item / axis.items_per_step % axis.size * axis.stride;
    return data + offset;
  }
};

// The leading axes that every operand of a call broadcasts against; `vmap` adds to them.
class Items {
 public:
  Items(const Buffer& result, std::size_t block_rank) {
    const auto& shape = result.shape;
    require(shape.size() >= block_rank, "a result has too few axes");
    shape_.assign(shape.begin(), shape.end() - block_rank);
    for (Index size : shape_) count_ *= size;
  }

  Index count() const { return count_; }

  template <class T>
  Operand<T> view(const Buffer& buffer, std::initializer_list<Index> block) const {
    const auto& shape = buffer.shape;
    require(buffer.type == data_type<std::remove_const_t<T>>(), "an operand has the wrong type");
    require(shape.size() == shape_.size() + block.size(), "an operand has the wrong rank");
    Index block_size = 1;
    std::size_t axis = shape_.size();
    for (Index size : block) {
      require(size > 0 && shape[axis++] == size, "an operand has the wrong shape");
      block_size *= size;
    }
    Operand<T> operand{static_cast<T*>(buffer.data), 0, {}};
    Index blocks = 1, items = 1;
    for (axis = shape_.size(); axis-- > 0;) {
      const bool broadcast = std::is_const_v<T> && shape[axis] == 1;
      require(broadcast || shape[axis] == shape_[axis], "the operands do not broadcast");
      if (shape[axis] > 1) operand.axes.push_back({items, shape[axis], blocks * block_size});
      blocks *= shape[axis];
      items *= shape_[axis];
    }
    if (blocks == count_) return {operand.data, block_size, {}};
    return operand;
  }

  // An empty buffer stands for an operand that was left out.
  template <class T>
  Operand<T> optional(const Buffer& buffer, std::initializer_list<Index> block) const {
    const bool empty = std::count(buffer.shape.begin(), buffer.shape.end(), 0) > 0;
    return empty ? Operand<T>{} : view<T>(buffer, block);
  }

 private:
  template <class T>
  static constexpr Buffer::Type data_type() {
    if (std::is_same_v<T, float>) return Buffer::kFloat;
    if (std::is_same_v<T, double>) return Buffer::kDouble;
    return std::is_same_v<T, std::int32_t> ? Buffer::kInt32 : Buffer::kBool;
  }

  std::vector<Index> shape_;
  Index count_ = 1;
};

// A call's arguments and results, handed out in order.
struct Buffers {
  std::vector<Buffer> arguments, results;
  std::size_t next_argument = 0, next_result = 0;

  Buffer argument() {
    require(next_argument < arguments.size(), "an argument is missing");
    return arguments[next_argument++];
  }

  Buffer result() {
    require(next_result < results.size(), "a result is missing");
    return results[next_result++];
  }
};

}  // namespace jaxdict
