// The table of kernels that layers call. Kernels never allocate, start threads or throw.
#pragma once

#include "base/cpu.h"
#include "base/types.h"

namespace jax_xsmm {

// Products read their operands as 32-bit words, each holding one or more neighbours along the depth.
enum class Format {
  kF32,
  kRoundedF32,  // float32 that holds a bfloat16 value.
  kBf16Pairs,
  kS16Pairs,
  kBytes,
  kFlippedBytes,  // The other signedness: int8 plus 128, or uint8 minus 128.
};

[[gnu::always_inline]] constexpr Index ElementsPerWord(Format format) {
  return format >= Format::kBytes ? 4 : format >= Format::kBf16Pairs ? 2 : 1;
}

// A packed right operand is a row of panels, each [depth in words][kPanel] and contiguous.
constexpr Index kPanel = 16, kWordBytes = 4, kPanelRowBytes = kPanel * kWordBytes;

// Converts an [outer, depth] block to words. One of the two source strides is 1. Depth is padded with zeros to a whole
// word, and in rows up to kPanel words more may be written.
struct Pack {
  Pointer from;
  Index outer, depth, outer_stride, depth_stride;
  Format format;
  bool to_panels;  // Else to one row of words for each outer index.
  char* to;
  Index to_stride;  // Bytes between panels or rows.
};

enum class Start {
  kZero,    // c = sum.
  kResume,  // The sum goes on from c, so cutting the depth into blocks changes no bit.
  kAdd,     // c += sum, which loses less to rounding when there are many blocks.
};

// Memory that will be needed next. Each tile of a product fetches one piece, a cache line for each word of its depth.
struct Ahead {
  const char* first = nullptr;
  Index pieces = 0, stride = 0;
};

// c[rows, columns] = sum over i < batch of a_i[rows, words] * b_i[words, columns]. Strides are in bytes.
struct Dot {
  Index rows, columns, words, batch;
  const char* a;
  Index a_row, a_batch;
  const char* b;
  Index b_word, b_panel, b_batch;  // For inner products b is laid out like a, and b_panel is its row stride.
  char* c;
  Index c_row;
  Start start;
  Ahead ahead;
};

using DotKernel = void (*)(const Dot&);

// The cell kernels work on a range of one row's hidden units; every pointer is to the first unit of that range.
struct CellStep {
  Index units, hidden;
  Activation activation;
  const float *a, *b;  // x @ kernel and h @ recurrent_kernel, with gates `gate_stride` apart.
  Index gate_stride;
  const float *bias, *recurrent_bias;  // Gates are `hidden` apart, here and in the record.
  const float* h;
  float *next_h, *c;
  float* record;  // What the backward pass needs, or null.
  Pointer h_output, c_output;
};

struct CellGradient {
  Index units, hidden;
  Activation activation;
  const float* record;
  Pointer dh_output, dc_output;
  float *dh, *dc;          // Of the new state on entry, and of the old one, bar the recurrent product's part, on exit.
  float *da, *db;          // db is written only where it differs from da.
  const float* d_gated_h;  // With the reset before the product: the gradient of r * h, and r * h itself.
  float* gated_h;
};

struct CellKernels {
  void (*step)(const CellStep&);
  void (*gradient)(const CellGradient&);
};

// Batch normalisation over a flat array. Per-channel values are laid out in tables, where element e finds its own at
// (e / run % runs) * period + e % run % period, so that a vector of elements reads a vector of the table.
struct Norm {
  Index run, runs, period;
  Activation activation;
  Pointer x, residual, y, dy, dx, dresidual;  // All of one type.
  const uint8_t* mask;
  const float *mean, *multiplier, *bias;  // z = (x - mean) * multiplier + bias + residual.
  const float *shift, *slope;             // dx = dz * multiplier + mask * (shift + slope * (x - mean)).
};

struct NormRange {
  Index begin, end;
  const uint8_t* positive;  // With ReLU: for each element from `begin`, whether y > 0. If null, z is recomputed.
};

struct Backend {
  void (*pack)(const Pack&);

  DotKernel dot_f32, dot_f32_by_bf16, dot_f32_by_plain_bf16, inner_f32, inner_bf16;
  DotKernel dot_bf16;  // Null without an instruction for it.
  Format integer_format;
  DotKernel dot_unsigned_by_signed, dot_signed_by_unsigned;

  // Between float32, bfloat16 and int32, and to int8 and uint8. Integers round half to even and saturate.
  void (*convert)(Matrix from, Matrix to, Index rows, Index columns);
  // values = activation(values + bias). `kept` receives what the derivative is a function of.
  void (*activate)(Activation, Matrix values, const float* bias, Matrix kept, Index rows, Index columns);
  // dz = dy * derivative(kept), and sums += its column sums. Either may be absent; sums is padded to whole panels.
  void (*activation_gradient)(Activation, Matrix dy, Matrix kept, Matrix dz, double* sums, Index rows, Index columns);
  // values = op(values, factor * operand), where a stride of 0 repeats the operand.
  void (*combine)(BinaryOp, Matrix values, float factor, Matrix operand, Index column_stride, Index rows,
                  Index columns);

  // For zero points. All wrap around.
  uint32_t (*sum_bytes)(Pointer bytes, Index count);
  void (*add_scaled_bytes)(uint32_t* sums, Pointer bytes, uint32_t factor, Index count);
  void (*add_offsets)(uint32_t* sums, uint32_t offset, const uint32_t* offsets, Index count);

  // For compressed kernels: a mask has one bit for each column of a panel's row. `expand` reads two rows past the
  // values.
  Index (*count_bits)(const uint16_t* masks, Index rows);
  void (*expand)(const uint16_t* masks, Index rows, const uint16_t* values, uint16_t* to);

  // reset_gate is the extra phase of the GRU that resets before the product.
  CellKernels lstm, gru, gru_reset_before, reset_gate, rnn;

  // Each adds to tables of sums: of x - centre, its square and the mask; and of dz and dz * (x - mean).
  void (*moments)(const Norm&, const NormRange&, const double* centre, double* sums);
  void (*gradient_sums)(const Norm&, const NormRange&, double* sums);
  void (*normalize)(const Norm&, const NormRange&);
  void (*norm_gradient)(const Norm&, const NormRange&);
  // One bit for each element, whether it is positive, with each row padded to whole bytes; and those bits as bytes.
  void (*pack_signs)(Pointer values, uint8_t* bits, Index rows, Index columns);
  void (*unpack_signs)(const uint8_t* bits, uint8_t* positive, Index rows, Index columns);
};

// The CPU must have the instruction set.
const Backend& BackendFor(Isa isa);

// The fastest instruction set that this CPU has.
Isa DefaultIsa();

// What the files in isa/ define.
extern const Backend kPortableBackend, kAvx2Backend, kAvx512Backend;
void Vbmi2Expand(const uint16_t* masks, Index rows, const uint16_t* values, uint16_t* to);
void VnniUnsignedBySigned(const Dot&);
void VnniSignedByUnsigned(const Dot&);
void Avx512Bf16Dot(const Dot&);
void AmxUnsignedBySigned(const Dot&);
void AmxSignedByUnsigned(const Dot&);
void AmxBf16Dot(const Dot&);

}  // namespace jax_xsmm
