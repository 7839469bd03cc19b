#pragma once

#include "kernels/backend.h"

namespace jax_xsmm {

class CompressedKernel;

// One side of a product, indexed by depth and by "outer": the row of a left operand, or the column of a right one.
struct Operand {
  Pointer data;
  Index outer_stride = 0, depth_stride = 0, batch_stride = 0;

  // A right operand may be packed already, as float32 or as pairs of bfloat16. outer_stride is then between panels.
  bool in_panels = false;
  // Or it may be compressed. Of the strides, only their order counts.
  const CompressedKernel* compressed = nullptr;

  // Each row of the matrix is one outer index.
  static Operand ByRows(Matrix matrix) { return {matrix.origin, matrix.stride, 1}; }
  // Each column of the matrix is one outer index.
  static Operand ByColumns(Matrix matrix) { return {matrix.origin, 1, matrix.stride}; }
  static Operand Panels(Pointer data, Index panel_stride) { return {data, panel_stride, kPanel, 0, true}; }

  Operand Transposed() const { return {data, depth_stride, outer_stride, batch_stride, in_panels, compressed}; }

  // In panels, `outer` must start a panel and `depth` a word.
  Operand From(Index outer, Index depth, Index entry = 0) const {
    Operand rest = *this;
    rest.data =
        data + (in_panels ? outer / kPanel : outer) * outer_stride + depth * depth_stride + entry * batch_stride;
    return rest;
  }
};

}  // namespace jax_xsmm
