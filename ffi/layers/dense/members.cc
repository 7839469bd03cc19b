#include "layers/dense/members.h"

#include <algorithm>
#include <utility>

#include "base/scratch.h"
#include "gemm/epilogue.h"

namespace jax_xsmm {
namespace {

using Side = SmallProducts::Side;

// The members' matrices as float32 that is rounded to the compute type: where they lie, if they already are.
class Floats {
 public:
  Floats(const Backend& backend, Pointer data, Type compute, Index size, Index members, bool shared)
      : stride_(shared ? 0 : size),
        count_(shared ? size : size * members),
        buffer_(data && (data.type != Type::kF32 || compute != Type::kF32) ? count_ + kPanel : 0),
        data_(buffer_.pointer() ? buffer_.as() : data.as<float>()) {
    const Format format = compute == Type::kF32 ? Format::kF32 : Format::kRoundedF32;
    if (buffer_.pointer()) backend.pack({data, 1, count_, 0, 1, format, false, buffer_.as<char>(), 0});
  }

  Side By(Index outer_stride, Index depth_stride) const { return {data_, stride_, outer_stride, depth_stride}; }

 private:
  const Index stride_, count_;
  const Scratch buffer_;
  const float* const data_;
};

void Write(const Backend& backend, SmallProducts products, Pointer out, const Epilogue& epilogue = {}) {
  if (!out) return;
  const Index size = products.members * products.rows * products.columns;
  const bool in_place = out.type == Type::kF32;
  const Scratch buffer(!in_place * size);
  SumBlock block{{in_place ? out : buffer.pointer()}, 0, 0, 1, size};
  products.c = block.sums.origin.as<float>();
  backend.multiply_small(products);
  ApplyEpilogue(backend, epilogue, block);
  if (!in_place) backend.convert(block.sums, {out}, 1, size);
}

}  // namespace

bool IsTiny(Index rows, Index inputs, Index outputs) {
  const auto [least, most] = std::minmax({rows, inputs, outputs});
  return least > 0 && most <= kSmallDepth && rows * inputs * outputs <= kMostMemberWork;
}

void MembersForward(const Backend& backend, const Dense& dense, const Members& members, Pointer y) {
  const Index rows = dense.rows, inputs = dense.inputs, outputs = dense.outputs;
  const Floats x(backend, dense.x, dense.compute, rows * inputs, members.count, members.share_x);
  const Floats kernel(backend, dense.kernel.data, dense.compute, inputs * outputs, members.count, members.share_kernel);
  Epilogue rest = dense.epilogue;
  rest.bias = nullptr;  // The products start from it.
  Write(backend,
        {members.count,
         rows,
         outputs,
         inputs,
         x.By(inputs, 1),
         kernel.By(dense.kernel.outer_stride, dense.kernel.depth_stride),
         {dense.epilogue.bias, members.share_bias ? 0 : outputs},
         nullptr},
        y, rest);
}

void MembersBackward(const Backend& backend, const Dense& dense, const Members& members,
                     const DenseGradients& gradients) {
  const Index count = members.count, rows = dense.rows, inputs = dense.inputs, outputs = dense.outputs;
  const Pointer kept = dense.epilogue.kept.origin;
  const Index size = rows * outputs, runs = members.share_dy || (kept && members.share_kept) ? count : 1;
  const Scratch exact(count * size);
  const auto each = [&](Pointer array, bool shared = false) { return Matrix{array, shared ? 0 : size}; };
  backend.epilogue_gradient({.activation = dense.epilogue.activation,
                             .gate = each(dense.epilogue.gate.origin),
                             .kept = each(kept, members.share_kept)},
                            {each(gradients.dy, members.share_dy), each(exact.pointer()),
                             each(gradients.epilogue.dresidual), each(gradients.epilogue.dgate)},
                            runs, count * size / runs);
  const float one = 1;
  Write(backend, {count, 1, outputs, rows, {&one, 0}, {exact.as(), size, 1, outputs}, {}, nullptr},
        gradients.epilogue.dbias);

  const Floats dz(backend, exact.pointer(), dense.compute, size, count, false);
  const Floats kernel(backend, dense.kernel.data, dense.compute, inputs * outputs, count, members.share_kernel);
  const Side transposed = kernel.By(dense.kernel.depth_stride, dense.kernel.outer_stride);
  Write(backend, {count, rows, inputs, outputs, dz.By(outputs, 1), transposed, {}, nullptr}, gradients.dx);

  const Floats x(backend, dense.x, dense.compute, rows * inputs, count, members.share_x);
  SmallProducts dkernel{count, inputs, outputs, rows, x.By(1, inputs), dz.By(1, outputs), {}, nullptr};
  if (gradients.transposes_dkernel) std::swap(dkernel.rows, dkernel.columns), std::swap(dkernel.a, dkernel.b);
  Write(backend, dkernel, gradients.dkernel);
}

}  // namespace jax_xsmm
