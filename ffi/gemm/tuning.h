// The numbers that decide how fast a product runs, and never what it computes. Costs are in multiply-adds.
#pragma once

#include "kernels/product.h"

namespace jax_xsmm {

// Which kernel runs.
constexpr Index kStreamingRows = 12;  // So few are bound by memory, and read the right operand in the order it lies in.
constexpr Index kWideningRows = 4;    // So few wait for bfloat16 weights to arrive, and can widen them meanwhile.
// Transposing the left operand does not pay for few columns, if the lines that a strip of it touches stay in L1.
constexpr Index kMostUntransposedColumns = 8 * kPanel, kMostUntransposedDepth = 256;
constexpr Index kCrowdingStride = 8 * kPanel;  // Rows that lie a multiple of this apart share few sets of L1.

// When the transposed product runs in its place.
constexpr Index kLeastTurnedDepthPerColumn = 8, kLeastTurnedRows = 4 * kPanel;
constexpr Index kTurnedPiece = 4096;  // Sums that are turned around in cache.
// Few rows become lanes. With more of them, packing costs little, and passing over zeros in the rows gains more.
constexpr Index kMostTurnedLanes = 3 * kPanel, kMostIdleLanes = 4, kLeastTurnedSidePerLane = 8;
constexpr Index kTurnedColumns = 6 * kPanel;  // Of a task.

// Tasks.
constexpr double kWorkPerTask = 1e5;  // It outweighs handing a task to a thread that is waiting for it.
constexpr int kMostTasksPerThread = 8;
constexpr double kLeftReadCost = 8, kRightReadCost = 16, kRightPackCost = 64;  // Of an element.
constexpr double kCachedRightReadCost = 4, kSumCost = 16;
constexpr double kNarrowTileColumns = 8;  // What a partly filled tile costs beyond its own columns.
constexpr double kStraggling = 0.3;       // The share of a task by which the last thread is late.
constexpr Index kMostTaskRows = 2048, kMostTaskSums = 1 << 20;  // They bound the sums that await conversion.
constexpr Index kExpandedTaskColumns = 4 * kPanel;              // A compressed kernel lies panel by panel.

// Blocks. The left operand is read again for each block of the right, which must be wide enough to pay for that.
constexpr Index kLeastBlockColumns = 8 * kPanel, kMostBlockColumns = 1024;
constexpr double kBlockShareOfL2 = 7. / 16;
constexpr Index kEpilogueBytes =
    48 << 10;                          // Of the sums of a narrowest block, which the epilogue should find in cache.
constexpr Index kLeastUsualRow = 64;   // From here on zeros may be passed over, which takes blocks of the usual height.
constexpr Index kDeepestBytes = 4096;  // Of a block's depth, so that a tile's rows of the left operand stay in L1.
constexpr Index kStreamBytes = 24 << 10;  // Of a block that few rows pack, which stays in L1.
constexpr Index kStreamsInPlace = 32;     // Long rows of the right operand that a core can follow at once.
constexpr Index kOneBlock = 1 << 15;      // Elements of the right operand that stay in any core's cache.

// Packing. The right operand stays in place if its rows take this few lines: an odd number spreads over the cache.
constexpr Index kMostOddLines = 48, kMostEvenLines = 8;
constexpr Index kSharedPacking = 1 << 15;  // Elements that are worth packing on several threads.
constexpr Index kMostSharedBytes = 64 << 20;
constexpr Index kMostRepeatedPackings = 2, kRowsForPacking = 256;  // Tasks with so many rows pay for their own.
constexpr Index kPackedAcross = 32, kPackedAlongDepth = 4096, kPackedAlongRows = 1024;  // The sides of such a piece.
constexpr Index kPackedColumns = 16 * kPanel;                                           // Of a piece of weights.
// Slabs of rows bound the memory that the left operand is packed into. Each packs the right operand again.
constexpr Index kSlabElements = 8 << 20, kLeastSlabRows = 96;

// Element-wise passes.
constexpr Index kLeastWidth = 16 * kPanel;  // Of a piece of a row that is read at the speed of a whole one.
constexpr Index kLeastBand = 16;            // Rows that pay for sums of their own.
constexpr Index kSummedPiece = 8192;        // Of the parts of a gradient, which are added up in cache.

}  // namespace jax_xsmm
