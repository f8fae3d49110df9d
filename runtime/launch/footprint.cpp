#include "runtime/launch/footprint.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace jit {
namespace {

// The offsets that a set of axes reaches: sums of stride * index, with each index from 0 to `last`.
class Offsets {
 public:
  void add(i64 stride, i64 last) {
    if (stride == 0 || last == 0) return;
    size_t place = count_++;
    for (; place > 0 && axes_[place - 1].stride > stride; --place) axes_[place] = axes_[place - 1];
    axes_[place] = {stride, last};
  }

  bool contains(i64 offset) && {
    fuse();
    return search(count_, offset);
  }

 private:
  struct Axis {
    i64 stride, last;
    i64 inner_reach;  // The largest offset of the axes with smaller strides.
  };

  // An axis that continues the one before it without a gap only makes that longer. Views of one allocation
  // mostly come down to two axes this way.
  void fuse() {
    size_t kept = 0;
    for (size_t i = 0; i < count_; ++i) {
      const Axis axis = axes_[i];
      Axis* inner = kept == 0 ? nullptr : &axes_[kept - 1];
      if (inner && axis.stride <= inner->stride * (inner->last + 1) && axis.stride % inner->stride == 0) {
        inner->last += axis.last * (axis.stride / inner->stride);
      } else {
        axes_[kept++] = {axis.stride, axis.last,
                         inner ? inner->inner_reach + inner->stride * inner->last : 0};
      }
    }
    count_ = kept;
  }

  // The outer axes move by multiples of their strides' common divisor, and the inner must make up the rest.
  bool falls_in_a_gap(size_t count, i64 offset) const {
    for (i64 divisor = 0; count-- > 0;) {
      divisor = std::gcd(divisor, axes_[count].stride);
      if (offset % divisor > axes_[count].inner_reach) return true;
    }
    return false;
  }

  // Tries each index of the outermost of `count` axes that leaves an offset within the others' reach.
  bool search(size_t count, i64 offset) {
    if (count == 0) return offset == 0;
    const Axis& axis = axes_[count - 1];
    const i64 first = ceil_div(std::max<i64>(offset - axis.inner_reach, 0), axis.stride);
    const i64 last = std::min(axis.last, offset / axis.stride);
    if (last - first > 1 && falls_in_a_gap(count, offset)) return false;
    for (i64 index = first; index <= last; ++index) {
      if (--steps_left_ < 0 || search(count - 1, offset - index * axis.stride)) return true;
    }
    return false;
  }

  Axis axes_[2 * Sizes::kMaxRank + 1];  // By ascending stride.
  size_t count_ = 0;
  i64 steps_left_ = 1'000'000;
};

}  // namespace

Footprint::Footprint(const Tensor& tensor) : tensor_(&tensor), begin_(0), end_(0) {
  if (tensor.data == nullptr || std::ranges::count(tensor.shape, 0) != 0) return;
  i64 dense = size_of(tensor.dtype);
  const i64 element = dense;
  i64 bytes = element;
  for (size_t axis = tensor.shape.size(); axis-- > 0;) {
    const i64 extent = tensor.shape[axis];
    if (extent == 1) {
      strides_[axis] = 0;
    } else if (tensor.strides.size() == 0) {
      strides_[axis] = std::exchange(dense, dense * extent);
    } else {
      strides_[axis] = tensor.strides[axis] * element;
    }
    bytes += (extent - 1) * strides_[axis];
  }
  begin_ = reinterpret_cast<std::uintptr_t>(tensor.data);
  end_ = begin_ + bytes;
}

bool Footprint::coincides(const Footprint& other) const {
  return begin_ == other.begin_ && end_ == other.end_ &&
         std::ranges::equal(tensor_->shape, other.tensor_->shape) &&
         std::equal(strides_, strides_ + tensor_->shape.size(), other.strides_);
}

// A shared byte lies some offset after our first byte and some offset before the other's last, so the two
// offsets add up to the distance between those.
bool Footprint::shares_a_byte(const Footprint& other) const {
  Offsets offsets;
  offsets.add(1, size_of(tensor_->dtype) + size_of(other.tensor_->dtype) - 2);
  for (const Footprint* side : {this, &other}) {
    const Sizes& shape = side->tensor_->shape;
    for (size_t axis = shape.size(); axis-- > 0;) offsets.add(side->strides_[axis], shape[axis] - 1);
  }
  return std::move(offsets).contains(static_cast<i64>(other.end_ - 1 - begin_));
}

}  // namespace jit
