// The ways to convolve. Each has two passes, since the data gradient is a convolution too.
#pragma once

#include "gemm/epilogue.h"
#include "gemm/gradient_sums.h"
#include "layers/conv/conv.h"
#include "layers/conv/tuning.h"

namespace jax_xsmm {

// Where finished sums go.
struct ConvOutput {
  Pointer y;
  Index channels;
  Epilogue epilogue = {};

  // Rows of y from this pixel on, `step` pixels apart.
  Matrix At(Index pixel, Index step = 1) const { return {y + pixel * channels, step * channels}; }
  // The block's rows are those of At(pixel, step), and its columns count from `channel`.
  void Apply(const Backend& backend, SumBlock block, Index pixel, Index step = 1, Index channel = 0) const;
  // Applies the epilogue, and then writes to y unless the sums are there.
  void Finish(const Backend& backend, SumBlock block, Index pixel, Index step = 1, Index channel = 0) const;
};

// A convolution with no epilogue, of either direction.
struct Sweep {
  Geometry geometry;
  Index groups, inputs, outputs;
  Type compute;
  Pointer x, kernel;
  Index place_stride, group_stride, input_stride, output_stride;  // Of the kernel.
  Operand panels = {};                                            // These two are as in Conv.
  const float* x_scale = nullptr;

  // The one that gives the gradient of x.
  Sweep Adjoint(Pointer dz) const;
  // One group's matrix at one place of the window, as a right operand.
  Operand KernelAt(Index place, Index group) const {
    return {kernel + place * place_stride + group * group_stride, output_stride, input_stride};
  }
};

// Rows of floats as the products see them. Up to kPanel elements after the last are written too.
void Round(const Backend& backend, Type compute, Matrix from, float* to, Index rows, Index columns);

struct Method {
  void (*convolve)(const Backend&, Team&, const Sweep&, const ConvOutput&);
  // dkernel is [places, inputs, groups * outputs], and dz is like the outputs.
  void (*kernel_gradient)(const Backend&, Team&, const Sweep&, Pointer dz, Pointer dkernel);
};

// In how many rounds each part of the batch sums the kernel's gradient. Longer float32 sums lose digits.
constexpr Index kRoundPixels = 1 << 16;
constexpr Index Rounds(Index pixels, Index parts) { return 1 + pixels / (parts * kRoundPixels); }

extern const Method kByPhases;   // Any convolution.
extern const Method kDepthwise;  // One input and one output in each group, or where HasNarrowGroups.
extern const Method kFilter;     // Where SuitsFilter.
extern const Method kScattered;  // Where ScatteringPays.
extern const Method kWinograd;   // Where WinogradPays, on float32 arrays.

bool HasNarrowGroups(const Backend& backend, const Sweep& sweep);
bool SuitsFilter(const Sweep& sweep);
bool ScatteringPays(const Sweep& sweep);
bool WinogradPays(const Sweep& sweep);

}  // namespace jax_xsmm
