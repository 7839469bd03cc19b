// Where Winograd's algorithm gives what direct sums would, up to rounding.
//
// Its error is relative to the largest value in a tile, not in an output's own window, and differs from place to place
// in the tile. So it would spoil small windows, zeros, ties and whole numbers, and spread a NaN.
#pragma once

#include <vector>

#include "layers/conv/methods.h"
#include "layers/conv/tiles.h"

namespace jax_xsmm {

struct SortedTiles {
  std::vector<Index> transformed, direct;
};

// A tile's side depends on its own pixels alone, so no image's result depends on another image.
SortedTiles SortTiles(const Backend& backend, Team& team, const Sweep& sweep);

// Whether a channel of the inputs or the outputs has a tap of only whole weights, or of only zeros or tiny ones.
bool HasExactTap(const Sweep& sweep);

// How many input channels may be summed in one run, given the sums of some of their |weights| at each tap. It is 0 if
// those are out of range, or if there would be too many runs to add up.
Index SafeRun(Index inputs, const float (&sums)[9][kPanel]);

// Whether an entry of the kernel's gradient sums only whole numbers, and is not simply zero.
bool HasWholeGradient(const Backend& backend, const Sweep& sweep, Pointer dz);

}  // namespace jax_xsmm
