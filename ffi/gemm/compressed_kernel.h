#pragma once

#include "base/scratch.h"
#include "base/team.h"
#include "gemm/operand.h"

namespace jax_xsmm {

// A bfloat16 [rows, columns] kernel as one mask for each row of each panel, and the values that the masks mark.
class CompressedKernel {
 public:
  // Throws unless the masks mark exactly `count` values.
  CompressedKernel(const Backend& backend, Team& team, Index rows, Index columns, const uint16_t* masks,
                   const uint16_t* values, Index count);

  // The kernel as a right operand. Its transpose is one too.
  Operand operand() const { return {{nullptr, Type::kBf16}, 1, kPanel, 0, false, this}; }

  // Writes some rows of a panel, each kPanel wide.
  void Expand(Index panel, Index row, Index rows, uint16_t* to) const;

  // Packs into panels the block of that operand, or of its transpose, that starts at (outer, depth).
  void PackBlock(const Pack& block, Index outer, Index depth) const;

 private:
  static constexpr Index kSpan = 192;  // Rows for which the place of the first value is noted.

  Index ValuesBefore(Index panel, Index row) const;

  const Backend& backend_;
  const Index rows_, spans_, count_;
  const uint16_t *const masks_, *const values_;
  const Scratch starts_;
};

}  // namespace jax_xsmm
