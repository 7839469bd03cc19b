// The table of kernels that layers call. Kernels never allocate, start threads or throw.
#pragma once

#include <vector>

#include "kernels/cell.h"
#include "kernels/epilogue_steps.h"
#include "kernels/product.h"
#include "kernels/row.h"
#include "kernels/scores.h"
#include "kernels/steps.h"
#include "kernels/window.h"

namespace jax_xsmm {

// Batch normalisation over a flat array. Per-channel values are laid out in tables, where element e finds its own at
// (e / run % runs) * period + e % run % period, so that a vector of elements reads a vector of the table.
struct Norm {
  Index run, runs, period;
  Activation activation;
  Pointer x, residual, y, dy, dx, dresidual;  // All of one type.
  const uint8_t* mask;
  const float *mean, *multiplier, *bias;  // z = (x - mean) * multiplier + bias + residual.
  const float *shift, *slope, *unit;      // dx = dz * multiplier + mask * (shift + slope * unit * (x - mean)).
};

struct NormRange {
  Index begin, end;
  const uint8_t* positive;  // With ReLU: for each element from `begin`, whether y > 0. If null, z is recomputed.
};

// Threefry's bits for consecutive counters c. If `half` is 0, a word is the xor of the two that (0, c) is hashed to.
// Otherwise (c, c + half) is hashed, and its two words lie that far apart.
struct Draw {
  const uint32_t* key;
  Index counter, half, count;
  uint32_t* bits;
};

struct ActivationTraits {
  const char* name;        // In jax.nn, or in _core/activations.py.
  bool keeps_input;        // Whether the derivative is a function of the input, rather than of the value.
  bool rectifies = false;  // Whether it tends to ReLU, though JAX's formula for it may overflow there.
  bool has_constants = false;
};

// The kernels that are written once over a vector type.
struct VectorKernels {
  // Each is found by its code.
  List<ActivationTraits> activations;
  List<Cell> cells;

  void (*pack)(const Pack&);
  void (*transpose)(Matrix from, Matrix to, Index rows, Index columns);  // Float32, from [rows, columns].
  void (*multiply_small)(const SmallProducts&);

  // Between float32, bfloat16 and int32, and to int8 and uint8. Integers round half to even and saturate.
  void (*convert)(Matrix from, Matrix to, Index rows, Index columns);
  // In place, on float32 sums.
  void (*epilogue)(const Epilogue&, Matrix sums, Index rows, Index columns);
  void (*epilogue_gradient)(const Epilogue&, const EpilogueGradients&, Index rows, Index columns);
  // values = op(values, factor * operand), where a stride of 0 repeats the operand.
  void (*combine)(BinaryOp, Matrix values, float factor, Matrix operand, Index column_stride, Index rows,
                  Index columns);

  // For zero points. All wrap around.
  uint32_t (*sum_bytes)(Matrix bytes, Index rows, Index columns);
  void (*add_scaled_bytes)(uint32_t* sums, Pointer bytes, uint32_t factor, Index count);
  void (*add_offsets)(Matrix sums, const uint32_t* of_rows, const uint32_t* of_columns, Index rows, Index columns);

  // For compressed kernels: a mask has one bit for each column of a panel's row. `expand` reads two rows past the
  // values.
  Index (*count_bits)(const uint16_t* masks, Index rows);
  void (*expand)(const uint16_t* masks, Index rows, const uint16_t* values, uint16_t* to);

  void (*draw_bits)(const Draw&);

  WindowKernels windows;
  GuardKernels guard;
  RowKernels rows;
  AttentionKernels attention;
  ScanKernels scans;

  // Each adds to tables of sums: of x - centre, its square and the mask; and of dz and dz * (x - mean).
  void (*moments)(const Norm&, const NormRange&, const double* centre, double* sums);
  void (*gradient_sums)(const Norm&, const NormRange&, double* sums);
  void (*normalize)(const Norm&, const NormRange&);
  void (*norm_gradient)(const Norm&, const NormRange&);
  // One bit for each element, whether it is positive, with each row padded to whole bytes; and those bits as bytes.
  void (*pack_signs)(Pointer values, uint8_t* bits, Index rows, Index columns);
  void (*unpack_signs)(const uint8_t* bits, uint8_t* positive, Index rows, Index columns);
};

// What a file in isa/ adds to the instruction sets whose features it includes.
struct InstructionSet {
  const char* name;
  Features needs;
  Features pays_with = 0;  // Without these too, it is not the default.
  const VectorKernels* vectors = nullptr;
  List<DotKernel> dots = {};
  // Replaces some of the vector kernels, if the CPU itself has these features.
  struct {
    Features needs;
    void (*apply)(VectorKernels&);
  } upgrade = {};
};

// The best kernels of an instruction set and of those that it includes.
class Backend : public VectorKernels {
 public:
  explicit Backend(const InstructionSet& set);

  const InstructionSet& set() const { return *set_; }
  bool IsAvailable() const;

  // Makes this the kernel of its kind.
  void Add(const DotKernel& kernel);
  // Null for bfloat16 without an instruction for it.
  const DotKernel* Find(DotKind kind) const { return dots_[int(kind)]; }
  void Run(const DotKernel& kernel, const Dot& dot) const;

 private:
  const InstructionSet* set_;
  const DotKernel *dots_[int(DotKind::kCount)] = {}, *replaced_[int(DotKind::kCount)] = {};
};

// All that this build has, available or not, the narrowest first.
const std::vector<Backend>& Backends();

// The fastest that this CPU has.
const Backend& DefaultBackend();

}  // namespace jax_xsmm
