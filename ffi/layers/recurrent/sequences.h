// Which rows take which steps, and where their data lies: all that the time loops know of lengths, masks, resets,
// direction and threads.
#pragma once

#include <span>
#include <vector>

#include "layers/recurrent/recurrent.h"

namespace jax_xsmm {

// Rows that go through time together, longest first, so that those still running at any step are the first ones.
// They are named by their place in that order. Step 0 is the first one taken: in reverse, a row's last position.
class Sequences {
 public:
  struct Row {
    Index index, span, length;  // The positions before its padding, and the steps that it takes among them.
  };

  // Consecutive steps whose running rows lie one after another in a buffer, to be multiplied all at once.
  struct Chunk {
    Index first_step;
    std::vector<Index> starts;  // Of each step's rows in the buffer, and their end.

    Index steps() const { return starts.size() - 1; }
    Index rows() const { return starts.back(); }
    Index Running(Index step) const { return starts[step + 1] - starts[step]; }
  };

  Sequences(const Recurrent& layer, std::vector<Row> rows, Index lanes);

  Index count() const { return rows_.size(); }
  const Row& operator[](Index row) const { return rows_[row]; }

  Index chunk_capacity() const { return capacity_; }
  std::vector<Index> ChunkBoundaries() const;
  Chunk ChunkOf(Index first_step, Index end_step) const;

  // The index of a step's element in the arrays that are [rows, steps] or [steps, rows].
  Index Position(Index row, Index step) const {
    if (layer_.mask) return At(row, Taken(row, step).time);
    return At(row, layer_.reverse ? rows_[row].length - 1 - step : step);
  }
  float* Record(Index row, Index step) const {
    const Index size = layer_.cell.slots * layer_.hidden;
    return layer_.record + (step * layer_.rows + rows_[row].index) * size;
  }
  // Rows lie too far apart for a core's own prefetcher. This fetches `count` features of a step's element of a sequence
  // that has `width`, if there is such a step.
  [[gnu::always_inline]] void FetchStep(Index row, Index step, Pointer sequence, Index width, Index count) const {
    if (sequence && Takes(row, step))
      Fetch((sequence + Position(row, step) * width).data, count * SizeOf(sequence.type));
  }
  // The records of a step, for a product to fetch meanwhile; empty unless those of these rows are one range.
  std::span<const char> Records(Index step) const;
  // Whether the state is zeroed before this step. In reverse, a reset acts after its own.
  bool IsCut(Index row, Index step) const {
    if (!layer_.resets) return false;
    if (layer_.mask) return Taken(row, step).cut;
    return layer_.reverse ? step > 0 && layer_.resets[Position(row, step - 1)] : layer_.resets[Position(row, step)];
  }
  // Multiplies some units of a row's state, or of its gradient, by a step's factor.
  void Scale(const Backend& backend, Index row, Index step, Matrix state, Index units) const {
    const Pointer factor{const_cast<float*>(layer_.factors) + Position(row, step)};
    backend.combine(BinaryOp::kMultiply, state, 1, {factor}, 0, 1, units);
  }
  // Likewise by a gate's dropout, from this unit on.
  void Drop(const Backend& backend, Index row, Index gate, Index unit, Matrix state, Index units) const {
    const Index which = rows_[row].index * layer_.dropouts + gate % layer_.dropouts;
    const Pointer dropout{const_cast<float*>(layer_.dropout) + which * layer_.h_size() + unit};
    backend.combine(BinaryOp::kMultiply, state, 1, {dropout}, 1, 1, units);
  }
  bool IsCutAtEnd(Index row) const { return (layer_.reverse || layer_.mask) && IsCut(row, rows_[row].length); }

  // Calls body(row, step, place in the buffer) for all of a chunk.
  void ForEach(Team& team, const Chunk& chunk, FunctionRef<void(Index, Index, Index)> body) const;
  void ZeroPadding(Pointer sequence, Index width) const;
  void ZeroUnusedRecords() const;
  // Between a [rows, size] array of the layer, which may be absent, and a buffer in the order of these rows.
  void LoadState(const float* from, Matrix to, Index size) const;
  void StoreState(Matrix from, Index row, float* to, Index size) const;

 private:
  struct Step {
    Index time;
    bool cut;  // By its own reset, or by that of a step skipped just before it.
  };

  bool Takes(Index row, Index step) const { return row < count() && step >= 0 && step < rows_[row].length; }
  void ListTakenSteps();
  const Step& Taken(Index row, Index step) const { return taken_[row * (rows_[0].length + 1) + step]; }
  Index At(Index row, Index time) const { return layer_.At(rows_[row].index, time); }
  Index Running(Index step) const;

  const Recurrent& layer_;
  const std::vector<Row> rows_;
  const Index capacity_;
  std::vector<Step> taken_;  // With a mask: each row's steps, and its end.
};

// The division of a batch among threads. Rows are independent, so parts of the batch never wait for each other. Threads
// share a part, and meet after every step, only when rows are few or one core's cache cannot hold the weights.
// A part that sums weight gradients is costly, so it may have several lanes of rows, which meet once for each chunk.
class Batch {
 public:
  Batch(const Backend& backend, const Recurrent& layer, int threads, Index summed_weights = 0);

  Index parts() const { return parts_; }
  Index lanes() const { return lanes_; }
  // The format to pack weights in, for the rows that will meet them.
  Format format() const { return format_; }
  void ForEachSequences(Index part, FunctionRef<void(const Sequences&)> body) const;

 private:
  const Recurrent& layer_;
  std::vector<Sequences::Row> rows_;
  Index parts_, lanes_;
  Format format_;
};

inline void Zero(Matrix state, Index row, Index unit, Index units) {
  std::fill_n(state.Row(row).as<float>() + unit, units, 0);
}

// Calls body(first unit, units) for ranges of a state's `size` units, on as many threads as a step of `rows` can use.
void ForEachUnitRange(Team& team, const Recurrent& layer, Index rows, Index size, FunctionRef<void(Index, Index)> body);

}  // namespace jax_xsmm
