// The kernels for the vector width whose header was included first.
#pragma once

#include "kernels/cells/gru.h"
#include "kernels/cells/lstm.h"
#include "kernels/cells/rnn.h"
#include "kernels/depthwise.h"
#include "kernels/dot.h"
#include "kernels/epilogue.h"
#include "kernels/expand.h"
#include "kernels/groups.h"
#include "kernels/guard.h"
#include "kernels/images.h"
#include "kernels/inner.h"
#include "kernels/linear_scan.h"
#include "kernels/norm.h"
#include "kernels/pack.h"
#include "kernels/row_norm.h"
#include "kernels/selective_scan.h"
#include "kernels/sliding.h"
#include "kernels/small.h"
#include "kernels/softmax.h"
#include "kernels/sparse.h"
#include "kernels/threefry.h"
#include "kernels/transpose.h"
#include "kernels/winograd.h"

namespace jax_xsmm {
namespace {

constexpr DotKernel kDots[] = {
    Float32Kernel(),
    DotKernelOf<F32ByColumnsProduct>(DotKind::kF32ByColumns, Format::kF32, Format::kF32),
    DotKernelOf<F32ByBf16Product>(DotKind::kF32ByBf16, Format::kF32, Format::kBf16Pairs),
    DotKernelOf<F32ByPlainBf16Product>(DotKind::kF32ByPlainBf16, Format::kF32, Format::kF32),
    DotKernelOf<S16Product>(DotKind::kUnsignedBytes, Format::kS16Pairs, Format::kS16Pairs),
    DotKernelOf<S16Product>(DotKind::kSignedBytes, Format::kS16Pairs, Format::kS16Pairs),
    InnerKernelOf<F32Product>(DotKind::kInnerF32, Format::kF32),
    InnerKernelOf<F32ByBf16Product>(DotKind::kInnerBf16, Format::kBf16Pairs),
};

// A cell's place is its code in exported programs: only append.
constexpr Cell kCells[] = {kLstm<false>, kGru<false>, kGruResetBefore<false>, kRnn,
                           kLstm<true>,  kGru<true>,  kGruResetBefore<true>};

constexpr VectorKernels kVectorKernels = {
    .activations = Activations::kTraits,
    .cells = kCells,
    .pack = PackWords,
    .transpose = TransposeMatrix,
    .multiply_small = MultiplySmall,
    .convert = Convert,
    .epilogue = RunEpilogue,
    .epilogue_gradient = EpilogueGradient,
    .combine = Combine,
    .sum_bytes = SumBytes,
    .add_scaled_bytes = AddScaledBytes,
    .add_offsets = AddOffsets,
    .count_bits = CountBits,
    .expand = ExpandPanel,
    .draw_bits = DrawBits,
    .windows = {Weigh, WeightGradient, kLanes, WeighGroups, GroupGradient, SumWindow, MaxWindow, Route, Correlate,
                SumRows, ScaleColumns, TransformForWinograd},
    .guard = {MeasureTiles, SumMagnitudes, AreFinite, HasWholeColumn},
    .rows = {RowMoments, NormalizeRows, RowGradientSums, RowGradient},
    .attention = {WeighScores, FinishRows, WeighScoresBackward, DotRows, ColumnMaxima, LargestMagnitude},
    .scans = {TakeLinearSteps<false>, TakeLinearSteps<true>, TakeSelectiveSteps, SelectiveStepsBackward, SumLanes},
    .moments = Moments,
    .gradient_sums = GradientSums,
    .normalize = Normalize,
    .norm_gradient = NormGradient,
    .pack_signs = PackSigns,
    .unpack_signs = UnpackSigns,
};

}  // namespace
}  // namespace jax_xsmm
