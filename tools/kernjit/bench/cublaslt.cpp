#include "tools/kernjit/bench/cublaslt.hpp"

#ifdef KERNJIT_HAS_CUBLASLT
#include <cublasLt.h>
#endif

#if CUBLAS_VERSION >= 120900  // The first with row and block scales on Hopper.

#include <fmt/format.h>

#include "compiler/backend/shared_library.hpp"

#define KJ_LT(function, ...) check(KJ_SYMBOL(library(), function)(__VA_ARGS__), #function)

namespace jit::tools {
namespace {

constexpr size_t kWorkspaceBytes = 32 << 20;  // What NVIDIA recommends for Hopper.
constexpr int kMostAlgorithms = 8;

const SharedLibrary& library() {
  static const SharedLibrary loaded({fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR)},
                                    "the rival cuBLASLt was not found");
  return loaded;
}

void check(cublasStatus_t status, const char* function) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw Error(fmt::format("{} failed with status {}", function, static_cast<int>(status)));
}

cublasLtHandle_t handle() {
  static cublasLtHandle_t created = nullptr;
  if (created == nullptr) KJ_LT(cublasLtCreate, &created);
  return created;
}

// cuBLASLt is column-major, so it is asked for the transpose: b times a.
class Product {
 public:
  Product(LtOperands operands, LtScale a, LtScale b, bool fast_accum) : operands_(std::move(operands)) {
    constexpr std::int32_t kModes[] = {
        CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F,
        CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F, CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F};
    KJ_LT(cublasLtMatmulDescInit_internal, &operation_, sizeof operation_, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<std::int8_t>(fast_accum));
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, kModes[static_cast<int>(b)]);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, kModes[static_cast<int>(a)]);
    point_at_scales(0);
    describe(a_, operands_("a", 0));
    describe(b_, operands_("b", 0));
    describe(out_, operands_("out", 0));
  }

  std::vector<cublasLtMatmulHeuristicResult_t> algorithms() {
    cublasLtMatmulPreferenceOpaque_t preference;
    KJ_LT(cublasLtMatmulPreferenceInit_internal, &preference, sizeof preference);
    KJ_LT(cublasLtMatmulPreferenceSetAttribute, &preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
          &kWorkspaceBytes, sizeof kWorkspaceBytes);
    std::vector<cublasLtMatmulHeuristicResult_t> found(kMostAlgorithms);
    int count = 0;
    const cublasStatus_t status = KJ_SYMBOL(library(), cublasLtMatmulAlgoGetHeuristic)(
        handle(), &operation_, &b_, &a_, &out_, &out_, &preference, kMostAlgorithms, found.data(), &count);
    found.resize(status == CUBLAS_STATUS_SUCCESS ? count : 0);
    return found;
  }

  void run(const cublasLtMatmulAlgo_t& algorithm, size_t set, Stream stream) {
    const float one = 1;
    const float kept = operands_("out", set).dtype == DType::f32 ? 1 : 0;
    void* out = const_cast<void*>(operands_("out", set).data);
    point_at_scales(set);
    KJ_LT(cublasLtMatmul, handle(), &operation_, &one, operands_("b", set).data, &b_,
          operands_("a", set).data, &a_, &kept, out, &out_, out, &out_, &algorithm, workspace_.data(),
          workspace_.size(), stream);
  }

 private:
  template <class Value>
  void set(cublasLtMatmulDescAttributes_t attribute, const Value& value) {
    KJ_LT(cublasLtMatmulDescSetAttribute, &operation_, attribute, static_cast<const void*>(&value),
          sizeof value);
  }

  void point_at_scales(size_t index) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, operands_("b_scale", index).data);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, operands_("a_scale", index).data);
  }

  static void describe(cublasLtMatrixLayoutOpaque_t& layout, const Tensor& tensor) {
    const size_t rank = tensor.shape.size();
    const cudaDataType type = tensor.dtype == DType::f32    ? CUDA_R_32F
                              : tensor.dtype == DType::bf16 ? CUDA_R_16BF
                                                            : CUDA_R_8F_E4M3;
    KJ_LT(cublasLtMatrixLayoutInit_internal, &layout, sizeof layout, type, tensor.shape[rank - 1],
          tensor.shape[rank - 2], tensor.strides[rank - 2]);
    if (rank == 2) return;
    const auto batches = static_cast<std::int32_t>(tensor.shape[0]);
    const std::int64_t stride = tensor.strides[0];
    KJ_LT(cublasLtMatrixLayoutSetAttribute, &layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batches,
          sizeof batches);
    KJ_LT(cublasLtMatrixLayoutSetAttribute, &layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &stride,
          sizeof stride);
  }

  LtOperands operands_;
  Buffer workspace_{kWorkspaceBytes, true};
  cublasLtMatmulDescOpaque_t operation_{};
  cublasLtMatrixLayoutOpaque_t a_{}, b_{}, out_{};
};

}  // namespace

std::vector<Step> cublaslt_rivals(const Gpu& gpu, const LtOperands& operands, LtScale a, LtScale b,
                                  bool fast_accum) {
  const auto product = std::make_shared<Product>(operands, a, b, fast_accum);
  std::vector<Step> rivals;
  for (const auto& found : product->algorithms()) {
    rivals.emplace_back([=, &gpu](size_t set) { product->run(found.algo, set, gpu.stream()); });
  }
  return rivals;
}

}  // namespace jit::tools

#else

std::vector<jit::tools::Step> jit::tools::cublaslt_rivals(const Gpu&, const LtOperands&, LtScale, LtScale,
                                                          bool) {
  return {};
}

#endif
