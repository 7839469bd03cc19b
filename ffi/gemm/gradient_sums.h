// The sums that become the gradients of weights and biases.
#pragma once

#include <algorithm>

#include "base/scratch.h"
#include "base/team.h"
#include "kernels/backend.h"

namespace jax_xsmm {

// Into how many parts a batch may be cut that this many threads could each take a part of, when every part needs sums
// of its own. Those stay under four times the gradient's size, or else under 1 MiB, and equal teams leave few threads
// idle.
constexpr Index PartsWithSums(Index threads, Index elements) {
  const Index most = std::max<Index>((1 << 18) / (elements + 1), 4);
  Index best = 1;
  for (Index parts = 2; parts <= std::min(threads, most); ++parts) {
    if (threads % parts <= threads / 8) best = parts;
  }
  return best;
}

// A gradient [rows, columns] to which several parts of the batch contribute, each into float32 sums of its own.
class GradientSum {
 public:
  // `out` may be absent. A gradient that is written in a single pass needs no sums.
  GradientSum(Pointer out, Index rows, Index columns, Index parts, bool single_pass = false);

  explicit operator bool() const { return bool(out_); }
  Matrix Part(Index part) const;
  void Zero(Index part) const;
  // Writes a part as the sum of rounds, each of which writes sums of its own: float32 drifts if one takes too many
  // terms.
  void AddRounds(const Backend& backend, Index part, Index rounds, FunctionRef<void(Index, Matrix)> round) const;
  // Adds up the parts, all of which must have been written.
  void Finish(const Backend& backend, Team& team) const;

 private:
  const Pointer out_;
  const Index size_, columns_, parts_;
  const bool first_is_out_;
  const Scratch sums_;
};

// The same for a bias. Its sums take one row at a time, and in float32 would lose digits over a large batch.
class BiasSum {
 public:
  BiasSum(Pointer out, Index size, Index parts);

  // Zeros to add to, or null if the gradient is absent.
  double* Part(Index part) const { return out_ ? sums_.as<double>() + part * RoundUp(size_, kPanel) : nullptr; }
  void Finish() const;

 private:
  float* const out_;
  const Index size_, parts_;
  const Scratch sums_;
};

// The gradients of an epilogue's operands, each only if it is wanted.
struct OperandGradients {
  Pointer dscale = {}, dbias = {}, dresidual = {}, dgate = {};
};

// Where the parts of a batch write them.
class EpilogueSums {
 public:
  EpilogueSums(const OperandGradients& out, Index columns, Index parts)
      : out_(out), columns_(columns), dscale_(out.dscale, columns, parts), dbias_(out.dbias, columns, parts) {}

  // For a part's rows from this one on. `dy` is the whole array, and `dsums` starts at that row.
  EpilogueGradients Part(Index part, Index row, Pointer dy, Matrix dsums) const {
    const auto rows = [&](Pointer array) { return Matrix{array, columns_}.From(row, 0); };
    return {rows(dy), dsums, rows(out_.dresidual), rows(out_.dgate), dscale_.Part(part), dbias_.Part(part)};
  }
  void Finish() const { dscale_.Finish(), dbias_.Finish(); }

 private:
  const OperandGradients out_;
  const Index columns_;
  const BiasSum dscale_, dbias_;
};

}  // namespace jax_xsmm
