#include "tools/kernjit/run/placed.hpp"

#include <algorithm>
#include <cstring>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "compiler/spec/extent.hpp"

namespace jit::tools {
namespace {

constexpr size_t kGuardBytes = 4096;
constexpr char kGuard = '\xff';

}  // namespace

// Calls visit(offset in the buffer, offset in dense order, bytes) for each contiguous run.
template <class Visit>
void PlacedTensor::for_each_run(Visit visit) const {
  if (info_.bytes == 0) return;
  const i64 element = size_of(info_.dtype);
  size_t axes = info_.shape.size();
  i64 run = 1;
  while (axes > 0 && info_.strides[axes - 1] == run) run *= info_.shape[--axes];

  std::vector<i64> index(axes);
  for (i64 dense = 0, offset = 0;; dense += run) {
    visit(start_ + offset * element, dense * element, run * element);
    size_t axis = axes;
    for (; axis > 0 && ++index[axis - 1] == info_.shape[axis - 1]; --axis) {
      offset -= info_.strides[axis - 1] * (info_.shape[axis - 1] - 1);
      index[axis - 1] = 0;
    }
    if (axis == 0) return;
    offset += info_.strides[axis - 1];
  }
}

PlacedTensor::PlacedTensor(OperandInfo info, std::string_view dense, bool on_gpu)
    : info_(std::move(info)), buffer_(info_.bytes + 2 * kGuardBytes + 3 * size_t(info_.align), on_gpu) {
  const auto base = reinterpret_cast<i64>(buffer_.data());
  start_ = round_up(base + i64{kGuardBytes}, i64{2} * info_.align) + info_.align - base;

  std::string image(buffer_.size(), kGuard);
  for_each_run([&](size_t to, size_t from, size_t bytes) { std::memcpy(&image[to], &dense[from], bytes); });
  for_each_run([&](size_t to, size_t from, size_t bytes) {
    if (std::memcmp(&image[to], &dense[from], bytes) == 0) return;
    throw InputError(
        fmt::format("{} has strides [{}], under which elements share memory, but their values differ",
                    info_.name, fmt::join(info_.strides, ", ")));
  });
  buffer_.write(0, image);
}

Argument PlacedTensor::argument() const {
  return {info_.name, {buffer_.data() + start_, info_.dtype, info_.shape, info_.strides}};
}

HostTensor PlacedTensor::collect() const {
  std::string image = buffer_.read(0, buffer_.size());
  HostTensor tensor{info_.dtype, info_.shape};
  for_each_run([&](size_t from, size_t /*to*/, size_t bytes) { tensor.bytes.append(image, from, bytes); });
  for_each_run([&](size_t from, size_t /*to*/, size_t bytes) { std::memset(&image[from], kGuard, bytes); });
  if (const size_t stray = image.find_first_not_of(kGuard); stray != std::string::npos) {
    throw Error(fmt::format("the kernel wrote outside the elements of {}, {} bytes from its start",
                            info_.name, static_cast<i64>(stray - start_)));
  }
  return tensor;
}

}  // namespace jit::tools
