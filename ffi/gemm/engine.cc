#include "gemm/engine.h"

#include "gemm/blocking.h"

namespace jax_xsmm {
namespace {

DotKind KindOfBytes(Type a) { return a == Type::kU8 ? DotKind::kUnsignedBytes : DotKind::kSignedBytes; }

DotKind ChooseKind(const Backend& backend, const Gemm& gemm) {
  const Operand &a = gemm.a, &b = gemm.b;
  if (gemm.compute == Type::kS32) return KindOfBytes(a.data.type);
  const bool bf16 = gemm.compute == Type::kBf16, multiplies_pairs = bf16 && backend.Find(DotKind::kBf16);
  if (b.in_panels) {
    return b.data.type == Type::kF32 ? DotKind::kF32 : multiplies_pairs ? DotKind::kBf16 : DotKind::kF32ByBf16;
  }
  const bool few_rows = gemm.rows <= kNarrow, few_columns = gemm.columns <= kNarrow;
  const bool thin =
      (few_columns && a.depth_stride == 1) || (few_rows && b.depth_stride == 1) || (few_rows && few_columns);
  if (thin && gemm.depth >= kLeastInnerDepth && !b.compressed) return bf16 ? DotKind::kInnerBf16 : DotKind::kInnerF32;
  if (gemm.rows <= kStreamingRows && b.data.type == Type::kBf16 && b.outer_stride == 1) return DotKind::kF32ByPlainBf16;
  if (multiplies_pairs) return DotKind::kBf16;
  const bool stays = gemm.depth <= kMostUntransposedDepth && a.depth_stride > 1 && a.depth_stride % kCrowdingStride;
  const bool by_columns =
      !bf16 && a.data.type == Type::kF32 && a.outer_stride == 1 && gemm.columns <= kMostUntransposedColumns;
  return by_columns && stays ? DotKind::kF32ByColumns : DotKind::kF32;
}

}  // namespace

int ShiftOfB(const Backend& backend, Type a, Type b) {
  const DotKernel& kernel = *backend.Find(KindOfBytes(a));
  return kernel.b != Format::kBytes || (a == b) == kernel.same_signedness ? 0 : b == Type::kS8 ? 128 : -128;
}

const DotKernel* KernelByColumns(const Backend& backend, Type compute) {
  if (compute == Type::kF32) return backend.Find(DotKind::kF32ByColumns);
  const DotKernel* const kernel = backend.Find(DotKind::kBf16ByColumns);
  return kernel && kernel->needs == backend.Find(DotKind::kBf16)->needs ? kernel : nullptr;
}

Engine ChooseEngine(const Backend& backend, const Gemm& gemm) {
  const DotKernel& kernel = *backend.Find(ChooseKind(backend, gemm));
  if (gemm.compute == Type::kS32) {
    return {kernel, kernel.a, ShiftOfB(backend, gemm.a.data.type, gemm.b.data.type) ? Format::kFlippedBytes : kernel.b};
  }
  const auto rounded = [&](Format format) {
    return format == Format::kF32 && gemm.compute == Type::kBf16 ? Format::kRoundedF32 : format;
  };
  return {kernel, rounded(kernel.a), rounded(kernel.b)};
}

}  // namespace jax_xsmm
