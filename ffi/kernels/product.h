// What a product kernel is given, and how it describes itself.
#pragma once

#include "base/cpu.h"
#include "kernels/epilogue_steps.h"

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

// Memory that will be needed next, as evenly spaced runs of cache lines. A tile fetches a line for each word of depth.
struct Ahead {
  const char* first = nullptr;
  Index runs = 0, stride = 0, lines = 0;

  // Hands over about this many lines, as whole runs. To fetch a few too many or too few does no harm.
  [[gnu::always_inline]] Ahead Take(Index count) {
    if (runs <= 0 || lines == 0) return {};
    const Ahead taken{first, count > lines ? count / lines : 1, stride, lines};
    first += taken.runs * stride, runs -= taken.runs;
    return taken;
  }
};

class LineFetcher {
 public:
  [[gnu::always_inline]] explicit LineFetcher(const Ahead& ahead)
      : next_(ahead.first), gap_(ahead.stride - kLineBytes * ahead.lines), lines_(ahead.lines), left_(ahead.lines) {}

  [[gnu::always_inline]] void operator()() {
    Fetch(next_);
    next_ += kLineBytes;
    if (--left_ == 0) next_ += gap_, left_ = lines_;
  }

 private:
  const char* next_;
  Index gap_, lines_, left_;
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
  Matrix rounded = {};  // The bfloat16 that these sums will become, if any. Its lines are fetched meanwhile.
  const Epilogue* finish = nullptr;  // For a kernel that `finishes`: the steps that it takes before it stores c.
};

// Rows or columns so few that they would leave most of a vector's lanes empty.
constexpr Index kNarrow = 4;

constexpr Index kSmallDepth = 64;

// For each member, c[rows, columns] = bias + a[rows, depth] * b[depth, columns]. c has no gaps. Either b.outer is 1, or
// b.depth is 1 and the depth at most kSmallDepth.
struct SmallProducts {
  struct Side {
    const float* data;
    Index member, outer = 0, depth = 0;  // Strides.
  };

  Index members, rows, columns, depth;
  Side a, b, bias;
  float* c;
};

// What is multiplied. The inner products are for operands that both run along the depth.
enum class DotKind {
  kF32,
  kF32ByColumns,  // a runs along its rows, and a_row is then the stride of its depth.
  kF32ByBf16,
  kF32ByPlainBf16,
  kBf16,
  kBf16ByColumns,
  kUnsignedBytes,  // In a. Those of b have the other signedness, unless the kernel says otherwise.
  kSignedBytes,
  kInnerF32,
  kInnerBf16,
  kCount,
};

// The sums that a kernel holds in registers.
struct TileSize {
  Index rows, columns;
};

struct DotKernel {
  DotKind kind;
  Format a, b;
  TileSize tile;
  Features needs;
  void (*run)(const Dot&);
  // Smaller blocks go to the kernel that this one replaced, which must read the same formats.
  Index least_rows = 0, least_words = 0;
  bool same_signedness = false;
  bool finishes = false;
};

}  // namespace jax_xsmm
