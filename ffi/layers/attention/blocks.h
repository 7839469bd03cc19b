// What the two passes share: the cut into blocks, and which keys a block of queries must meet.
#pragma once

#include <algorithm>

#include "base/function_ref.h"
#include "gemm/gemm.h"
#include "layers/attention/attention.h"

namespace jax_xsmm {

// One key head of one example, with the heads of queries that share it.
class KeyHead {
 public:
  // `softmax` is [group, queries].
  KeyHead(const Backend& backend, const Attention& attention, Index index, RowSoftmax* softmax);

  Matrix Of(Heads heads) const { return heads.Of(example, key_head); }
  Index blocks() const { return attention.group() ? CeilDiv(attention.queries, block_queries) : 0; }
  Index block_rows() const { return block_queries * attention.group(); }

  const Backend& backend;
  const Attention& attention;
  const Index example, key_head;
  const Index block_queries;  // The same in both passes, so that they compute the same scores.
  RowSoftmax* const softmax;
  const float reach;  // That no product times the scale exceeds, if a mask or a bias is added to those.
};

// Keys that start a panel. They are `alike` if every query gives each of them the fill for a score.
struct Span {
  Index first, keys;
  bool alike;
};

// Some queries, in every head of the group. Its rows are those of one head after another.
class QueryBlock {
 public:
  QueryBlock(const KeyHead& head, Index index)
      : head_(head),
        attention_(head.attention),
        first_(index * head.block_queries),
        queries_(std::min(head.block_queries, attention_.queries - first_)) {}

  Index queries() const { return queries_; }
  Index rows() const { return queries_ * attention_.group(); }

  // Each gives the share of one member of the group.
  Matrix In(Heads heads, Index member) const { return heads.Of(head_.example, Head(member)).From(first_, 0); }
  Grid In(const Table& table, Index member) const { return table.Of(head_.example, Head(member), first_); }
  Matrix In(Matrix own_rows, Index member) const { return own_rows.From(member * queries_, 0); }
  RowSoftmax* Softmax(Index member) const { return head_.softmax + member * attention_.queries + first_; }
  Scores ScoresOf(Index member, const Span& span, Matrix products) const;

  // Its rows as one matrix: in `buffer`, of the type that is computed in, unless they are read too seldom to pay for
  // it.
  Matrix Gather(Heads from, Pointer buffer, Index width) const;

  // Writes the results, from the sums of weighted values.
  void Finish(Matrix sums, Heads y, Heads unrounded) const;

  // The spans of at most `most` keys, between these two, that have any weight. The open ones come first. Whether the
  // others have weight is then judged from the softmax, so `body` must keep that up to date.
  void ForEachSpan(Index begin, Index end, Index most, FunctionRef<void(const Span&)> body) const;

 private:
  Index Head(Index member) const { return head_.key_head * attention_.group() + member; }
  // Marks the panels that may hold an open pair, and returns a bound on the scores in the others.
  double Survey(Index begin, Index keys, uint8_t* open_panels) const;
  bool HasWeight(double score) const;

  const KeyHead& head_;
  const Attention& attention_;
  const Index first_, queries_;
};

// The format of a right operand that many blocks of queries meet.
Format PanelFormat(const Backend& backend, Type compute);

}  // namespace jax_xsmm
