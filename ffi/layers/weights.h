// The weights of a layer during one call, and the sums that become their gradients.
#pragma once

#include <optional>

#include "base/scratch.h"
#include "base/team.h"
#include "layers/operand.h"

namespace jax_xsmm {

// A right operand [depth, gates * units] that several products may share.
class Weights {
 public:
  struct Shape {
    Index depth, units, gates = 1;
  };

  // Packs `source` if `format` is given and it is a plain matrix. Each gate then starts a panel.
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

// A gradient [rows, columns] to which several parts of the batch contribute, each into float32 sums of its own.
class GradientSum {
 public:
  // `out` may be absent. A gradient that is written in a single pass needs no sums.
  GradientSum(Pointer out, Index rows, Index columns, Index parts, bool single_pass = false);

  explicit operator bool() const { return bool(out_); }
  Matrix Part(Index part) const;
  void Zero(Index part) const;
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

}  // namespace jax_xsmm
