#include "tests/support/vast.hpp"

#include <sys/mman.h>

#include <cstring>
#include <optional>

#include "tests/support/tensors.hpp"
#include "tools/kernjit/run/buffer.hpp"

namespace jit::test {
namespace {

// A zeroed operand of which only the far corner is ever copied. On the host it takes memory just for the
// pages that are touched.
class Vast {
 public:
  Vast(OperandInfo info, bool on_gpu) : info_(std::move(info)) {
    if (on_gpu) {
      device_.emplace(info_.bytes, true).fill(0);
      return;
    }
    const size_t bytes = info_.bytes;
    void* pages =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    madvise(pages, bytes, MADV_NOHUGEPAGE);
    host_ = {static_cast<char*>(pages), [bytes](char* data) { munmap(data, bytes); }};
  }

  Argument argument() const {
    const void* data = device_ ? static_cast<void*>(device_->data()) : host_.get();
    return {info_.name, {data, info_.dtype, info_.shape, info_.strides}};
  }

  void write_corner(const HostTensor& corner) const {
    for_each_run(corner.shape, [&](size_t to, size_t from, size_t bytes) {
      if (device_) device_->write(to, {&corner.bytes[from], bytes});
      if (host_) std::memcpy(host_.get() + to, &corner.bytes[from], bytes);
    });
  }

  HostTensor read_corner(const Extents& shape) const {
    HostTensor corner{info_.dtype, shape};
    for_each_run(shape, [&](size_t from, size_t /*to*/, size_t bytes) {
      corner.bytes += device_ ? device_->read(from, bytes) : std::string(host_.get() + from, bytes);
    });
    return corner;
  }

 private:
  template <class Visit>
  void for_each_run(const Extents& corner, Visit visit) const {
    const std::int64_t element = size_of(info_.dtype);
    const std::int64_t run = (corner.size() > 1 ? corner.back() : 1) * element;
    const size_t axis = std::max<size_t>(corner.size(), 2) - 2;
    for (std::int64_t i = 0; i < corner[axis]; ++i) {
      visit(info_.bytes - (corner[axis] - 1 - i) * info_.strides[axis] * element - run, i * run, run);
    }
  }

  OperandInfo info_;
  std::optional<tools::Buffer> device_;
  std::shared_ptr<char> host_;
};

}  // namespace

tools::HostTensors run_in_far_corners(const Kernel& kernel, const tools::HostTensors& corners) {
  const bool on_gpu = kernel.target() != "cpu";
  std::map<std::string, Vast> operands;
  std::vector<Argument> arguments;
  for (const OperandInfo& info : kernel.operands()) {
    const Vast& operand = operands.try_emplace(info.name, info, on_gpu).first->second;
    operand.write_corner(corners.at(info.name));
    arguments.push_back(operand.argument());
  }
  const tools::Buffer workspace(kernel.workspace_bytes(), on_gpu);
  kernel.launch(arguments, nullptr, {workspace.data(), workspace.size()});

  tools::HostTensors outputs;
  for (const OperandInfo& info : kernel.operands()) {
    if (info.access != Access::read)
      outputs[info.name] = operands.at(info.name).read_corner(corners.at(info.name).shape);
  }
  return outputs;
}

}  // namespace jit::test
