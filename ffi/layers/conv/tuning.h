// The numbers that choose a convolution's method and cut up its work. Those that bound its error are in guard.cc.
#pragma once

#include "gemm/tuning.h"

namespace jax_xsmm {

constexpr Index kLeastPartPixels = 64;        // That pay for a gradient of their own.
constexpr Index kWeightColumns = 4 * kPanel;  // That are packed together, and the least that meet all the images.
constexpr double kLaneCost = 8, kDepthwiseOutputCost = 4;  // In a tile's multiply-adds, and in taps.

constexpr Index kMostDepthwiseTaps = 256;  // Whose tables of pixels are made at once.
constexpr Index kMostGroupTerms = 1024;    // Of one float32 sum over taps and a narrow group's inputs.

// In place.
constexpr Index kLeastRun = 3;  // Words that lie side by side in the image.
constexpr double kMostSlabShareOfL2 = 5. / 8;
// A tile's rows are well filled by this share of as many images, or by a line of this many tiles.
constexpr double kLeastTileShare = 2. / 3;
constexpr Index kLeastLineTiles = 4;
constexpr Index kLongestLine = 96;  // Outputs that are finished together.
constexpr int kLinesPerThread = 4;

// The kernel's gradient, in place. Few outputs leave lanes empty, and the rows of many crowd a few sets of the cache.
constexpr Index kMostPointwiseOutputs = 8 * kPanel, kMostOutputs = 32 * kPanel;
constexpr Index kSummedPixels = 256;  // That a block takes at once, for each pair of threads up to this many:
constexpr int kMostThreadPairs = 8;
// bfloat16 images are interleaved in pairs, by each phase. An odd one out must be one of many.
constexpr Index kPairedWords = 1 << 20;  // Of x and dz together.
constexpr Index kMostPairedPhases = 5, kLeastOddBatch = 9;

// Gathered patches: the pixels of a block, which should stay in cache and must pay for a pass over the weights.
constexpr Index kPatchBlocksInL2 = 3;
constexpr Index kLeastPatches = 96, kMostPatches = 1024;
constexpr Index kMostStreamingPixels = 256;                               // That make one block, whatever its size.
constexpr Index kLeastGradientPatches = 128, kMostGradientPatches = 256;  // For each thread,
constexpr Index kLeastSharedPatches = 512, kMostSharedPatches = 2048;     // and for several together.

// Winograd's algorithm. Its costs, in multiply-adds: transforming one channel of one point, and one weight; and,
// for the direct sum that it is compared with, gathering one element of a patch.
constexpr double kTransformCost = 12, kWeightTransformCost = 32, kGatherCost = 3;
constexpr Index kLeastTiles = 24, kMostTiles = 96;  // Of a block.
constexpr Index kLeastTilesOfLargeWeights = 48, kGradientTilesOfLargeWeights = 128;
constexpr Index kLeastPartTiles = 16;      // That pay for a gradient of their own.
constexpr Index kFinishedTiles = 8;        // Whose outputs are still in the first cache for the epilogue.
constexpr Index kTransformedPiece = 1024;  // Weights of a gradient that one task transforms back.

// Scattered products.
constexpr Index kLeastScatteredInputs = 8;   // With fewer, adding the products takes longer than making them.
constexpr Index kLeastScatteredPixels = 48;  // That pay for a pass over the weights.
constexpr Index kUsualTileRows = 6;
constexpr Index kLeastSlabWindows = 8;  // Beside which the inputs that two slabs share are few.

// Chains of layers.
constexpr double kBandsShareOfL2 = 5. / 8;
constexpr Index kLeastStripRows = 7;  // Beside which the rows that two strips share are few.
constexpr int kStripsPerThread = 4;
constexpr Index kTransposedSide = 256;  // Of a piece of an image whose channels are moved.

// Filters of one channel.
constexpr Index kLongestPiece = 512;         // Outputs that are summed together.
constexpr Index kLongestCorrelation = 1024;  // Terms with which its inputs stay in the first cache.
constexpr Index kLongestStride = 16;
constexpr Index kLeastGatheredTaps = 8;  // Of a line of the window, that pay for a call of their own.

}  // namespace jax_xsmm
