#include "layers/attention/short_heads.h"

#include <cfloat>

#include "base/scratch.h"
#include "layers/attention/blocks.h"
#include "layers/attention/tuning.h"

namespace jax_xsmm {
namespace {

constexpr Index kStride = kMostShortSide + kPanel;  // Packing may write a panel beyond a row.

// Buffers for a run of heads, and products of float32 that call their kernels directly.
class Workspace {
 public:
  enum Buffer { kQuery, kKey, kValue, kDy, kPanels, kWeights, kGradients, kSums, kBuffers };

  Workspace(const Backend& backend, Type compute)
      : backend_(backend),
        format_(compute == Type::kF32 ? Format::kF32 : Format::kRoundedF32),
        memory_(kBuffers * kMostShortSide * kStride) {}

  Matrix operator[](Buffer buffer) const { return {memory_.pointer() + buffer * kMostShortSide * kStride, kStride}; }

  // Where it lies, unless it must be widened or rounded.
  Matrix Floats(Matrix from, Index rows, Index columns, Buffer buffer) const {
    if (from.origin.type == Type::kF32 && format_ == Format::kF32) return from;
    const Matrix to = (*this)[buffer];
    backend_.pack(
        {from.origin, rows, columns, from.stride, 1, format_, false, to.origin.as<char>(), kStride * kWordBytes});
    return to;
  }

  // out[rows, columns] = left times the transpose of right[columns, depth].
  void ByTranspose(Matrix left, Matrix right, Matrix out, Index rows, Index columns, Index depth) const {
    char* const panels = (*this)[kPanels].origin.as<char>();
    backend_.pack({right.origin, columns, depth, right.stride, 1, format_, true, panels, depth * kPanelRowBytes});
    Run(DotKind::kF32, left, panels, kPanelRowBytes, depth * kPanelRowBytes, out, rows, columns, depth);
  }

  // out[rows, columns] = left, or its transpose if that is read by columns, times right. out may be bfloat16.
  void Product(DotKind kind, Matrix left, Matrix right, Matrix out, Index rows, Index columns, Index depth) const {
    const Matrix sums = out.origin.type == Type::kF32 ? out : (*this)[kSums];
    Run(kind, left, right.origin.as<char>(), right.stride * kWordBytes, kPanelRowBytes, sums, rows, columns, depth);
    if (out.origin.type != Type::kF32) backend_.convert(sums, out, rows, columns);
  }

 private:
  void Run(DotKind kind, Matrix a, const char* b, Index b_word, Index b_panel, Matrix c, Index rows, Index columns,
           Index depth) const {
    backend_.Find(kind)->run({rows,
                              columns,
                              depth,
                              1,
                              a.origin.as<char>(),
                              a.stride * kWordBytes,
                              0,
                              b,
                              b_word,
                              b_panel,
                              0,
                              c.origin.as<char>(),
                              c.stride * kWordBytes,
                              Start::kZero,
                              {}});
  }

  const Backend& backend_;
  const Format format_;
  const Scratch memory_;
};

// Calls body(workspace, head, block) for each head.
void ForEachHead(const Backend& backend, Team& team, const Attention& attention, const auto& body) {
  const Index count = attention.examples * attention.heads, run = CeilDiv(count, kShortTasksPerThread * team.size());
  team.For(count ? CeilDiv(count, run) : 0, [&](Index task) {
    const Workspace workspace(backend, attention.compute);
    RowSoftmax unsaved[kCausalBlockRows];
    for (Index index = task * run; index < std::min(count, (task + 1) * run); ++index) {
      const KeyHead head(backend, attention, index,
                         attention.softmax ? attention.softmax + index * attention.queries : unsaved);
      body(workspace, head, QueryBlock(head, 0));
    }
  });
}

}  // namespace

bool HasShortHeads(const Attention& attention) {
  const auto fits = [](Index size, Index most) { return size > 0 && size <= most; };
  return attention.group() == 1 && !attention.bias && fits(attention.queries, kCausalBlockRows) &&
         fits(attention.keys, kMostShortSide) && fits(attention.depth, kMostShortSide) &&
         fits(attention.width, kMostShortSide);
}

void ShortHeadsForward(const Backend& backend, Team& team, const Attention& attention, Heads y, Heads unrounded) {
  const Index queries = attention.queries, keys = attention.keys, depth = attention.depth, width = attention.width;
  ForEachHead(backend, team, attention, [&](const Workspace& own, const KeyHead& head, const QueryBlock& block) {
    const Matrix weights = own[Workspace::kWeights], sums = own[Workspace::kSums];
    const Matrix query = own.Floats(head.Of(attention.query), queries, depth, Workspace::kQuery);
    own.ByTranspose(query, head.Of(attention.key), weights, queries, keys, depth);
    std::fill_n(head.softmax, queries, RowSoftmax{-FLT_MAX, 0});
    backend.attention.weigh(block.ScoresOf(0, {0, keys, false}, weights), sums, width);
    const Matrix value = own.Floats(head.Of(attention.value), keys, width, Workspace::kValue);
    own.Product(DotKind::kF32, weights, value, sums, queries, width, keys);
    block.Finish(sums, y, unrounded);
  });
}

void ShortHeadsBackward(const Backend& backend, Team& team, const Attention& attention,
                        const AttentionGradients& gradients) {
  const Index queries = attention.queries, keys = attention.keys, depth = attention.depth, width = attention.width;
  ForEachHead(backend, team, attention, [&](const Workspace& own, const KeyHead& head, const QueryBlock& block) {
    const Matrix weights = own[Workspace::kWeights], dscores = own[Workspace::kGradients];
    const Matrix query = own.Floats(head.Of(attention.query), queries, depth, Workspace::kQuery);
    const Matrix dy = own.Floats(head.Of(gradients.dy), queries, width, Workspace::kDy);
    float means[kCausalBlockRows];
    backend.attention.dot_rows(head.Of(gradients.y), dy, queries, width, means);
    own.ByTranspose(query, head.Of(attention.key), weights, queries, keys, depth);
    own.ByTranspose(dy, head.Of(attention.value), dscores, queries, keys, width);
    backend.attention.weigh_backward(block.ScoresOf(0, {0, keys, false}, weights), dscores, means, {});
    if (gradients.dvalue)
      own.Product(DotKind::kF32ByColumns, weights, dy, head.Of(gradients.dvalue), keys, width, queries);
    if (gradients.dkey)
      own.Product(DotKind::kF32ByColumns, dscores, query, head.Of(gradients.dkey), keys, depth, queries);
    if (!gradients.dquery) return;
    const Matrix key = own.Floats(head.Of(attention.key), keys, depth, Workspace::kKey);
    own.Product(DotKind::kF32, dscores, key, head.Of(gradients.dquery), queries, depth, keys);
  });
}

}  // namespace jax_xsmm
