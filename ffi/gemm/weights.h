// The weights of a layer during one call.
#pragma once

#include <optional>

#include "base/scratch.h"
#include "base/team.h"
#include "gemm/operand.h"

namespace jax_xsmm {

// A right operand [depth, gates * units] that several products may share.
class Weights {
 public:
  struct Shape {
    Index depth, units, gates = 1;
    bool together = false;  // Whether every product takes all the gates.
  };

  // Packs `source` if `format` is given and it is a plain matrix. Each gate that is used alone then starts a panel.
  Weights(const Backend& backend, Team& team, const Operand& source, Shape shape, std::optional<Format> format = {});

  // Columns from one gate to the next.
  Index gate_stride() const { return gate_stride_; }
  Operand From(Index gate, Index unit) const { return operand_.From(gate * gate_stride_ + unit, 0); }

  // The best format for weights that meet this many rows at a time.
  static Format FormatFor(const Backend& backend, Type compute, Index rows);

 private:
  void PackPanels(const Backend& backend, Team& team, Shape shape, Format format);
  void ClearPadding(Shape shape);

  Operand operand_;
  Index gate_stride_;
  std::optional<Scratch> panels_;
};

}  // namespace jax_xsmm
