// What the kernels of attention are given.
#pragma once

#include "base/types.h"

namespace jax_xsmm {

// What a mask does to the score of a pair that it shuts. The values are the codes in exported programs.
enum class Shutting {
  kReplacesScore,    // fill
  kReplacesProduct,  // fill + bias
  kAdds,             // product * scale + fill + bias
};

// An open pair's score is product * scale + bias. Its weight is the softmax of that, or 0 if it is dropped. Where
// pairs can be dropped, the others' weights are multiplied by `gain`, which must otherwise be 1.
struct Scoring {
  float scale, fill, gain;
  Shutting shutting;
  bool drops_shut;  // Whether shut pairs are dropped too.
};

// A value for each query and key. A stride of 0 repeats it, and that of the keys is otherwise 1.
struct Grid {
  Pointer origin;
  Index query = 0, key = 0;

  [[gnu::always_inline]] explicit operator bool() const { return origin.data != nullptr; }
  [[gnu::always_inline]] Pointer At(Index row, Index column) const { return origin + (row * query + column * key); }
};

// A query's largest score, and the sum of exp(score - largest). Their logarithm would lose the sum at large scores.
struct RowSoftmax {
  float largest, sum;
};

// exp of anything lower is taken for 0.
constexpr float kLeastExponent = -87;

// Some queries of one head, against a run of keys.
struct Scores {
  Index queries, first_key, keys;
  Scoring scoring;
  // Each may be absent, and starts at key 0. `bounds` holds each query's first open key and the end, as int32.
  Grid bounds, mask, bias, keep;
  RowSoftmax* softmax;
  Matrix products;  // float32, in rows of whole panels. The kernels replace them with the weights.
};

struct AttentionKernels {
  // Adds the keys to the running softmax, and brings the sums of weighted values to its new scale.
  void (*weigh)(const Scores&, Matrix sums, Index width);
  // y = sums * gain / the softmax's sum. If it `drops`, a row whose weights are all dropped is 0 even with no softmax.
  void (*finish)(const RowSoftmax*, float gain, bool drops, Matrix sums, Matrix y, Index rows, Index width);
  // With the softmax finished. `gradients` are the weights' and become the products', and `means` are their averages
  // under the weights. Adds to dbias. Without `gradients` it only makes the weights.
  void (*weigh_backward)(const Scores&, Matrix gradients, const float* means, Grid dbias);
  void (*dot_rows)(Matrix left, Matrix right, Index rows, Index width, float* dots);
  // Raises each of `maxima` to the largest of its column. NaN counts as infinite, here and in the next.
  void (*column_maxima)(Grid, Index rows, Index columns, float* maxima);
  float (*largest_magnitude)(Matrix, Index rows, Index columns);
};

}  // namespace jax_xsmm
