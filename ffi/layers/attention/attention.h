// Attention, in blocks of queries against blocks of keys. No array of queries by keys is ever stored.
#pragma once

#include "base/team.h"
#include "kernels/backend.h"

namespace jax_xsmm {

// A vector for each example, position and head. Strides are in elements.
struct Heads {
  Pointer data;
  Index example = 0, position = 0, head = 0;

  explicit operator bool() const { return bool(data); }
  Matrix Of(Index own_example, Index own_head) const {
    return {data + (own_example * example + own_head * head), position};
  }
};

// A value for each example, head, query and key. A stride of 0 repeats it.
struct Table {
  Pointer data;
  Index example = 0, head = 0, query = 0, key = 0;

  explicit operator bool() const { return bool(data); }
  Grid Of(Index own_example, Index own_head, Index first_query) const {
    return {data + (own_example * example + own_head * head + first_query * query), query, key};
  }
};

struct Attention {
  Index examples, queries, keys, heads, key_heads;
  Index depth, width;  // Of a query or key, and of a value.
  Type compute;
  Scoring scoring;
  Heads query, key, value;
  Table bounds, mask, bias, keep;  // As in `Scores`.
  RowSoftmax* softmax;             // [examples, heads, queries]. The forward pass writes it, if it is given.

  Index group() const { return key_heads ? heads / key_heads : 0; }  // The heads that share a key head.
};

// Each gradient of an operand may be absent.
struct AttentionGradients {
  Heads y, dy, dquery, dkey, dvalue;
  Table dbias;  // float32, and zero on entry.
};

// The gradients of the scores are differences, which a y in bfloat16 would spoil. So it can also be had `unrounded`.
void AttentionForward(const Backend& backend, Team& team, const Attention& attention, Heads y, Heads unrounded = {});
void AttentionBackward(const Backend& backend, Team& team, const Attention& attention,
                       const AttentionGradients& gradients);

}  // namespace jax_xsmm
