#include "layers/recurrent/sequences.h"

#include <algorithm>
#include <cstring>

#include "gemm/blocking.h"
#include "gemm/gradient_sums.h"
#include "gemm/weights.h"

namespace jax_xsmm {
namespace {

constexpr Index kRowsTogether = 192;       // More would push the state and the gates of a step out of cache.
constexpr double kWorkPerMeeting = 3.3e5;  // Multiply-adds that outweigh threads waiting for each other.
constexpr Index kLeastChunkRows = 192, kMostChunkRows = 512, kChunksInL2 = 3;
constexpr Index kCachesOfLargeWeights = 4;
// Each pass over the weights should serve a tile's rows, unless that would leave even a few threads idle.
constexpr Index kTileRows = 8, kFewThreads = 4;
// Weights that only just outgrow a cache are fetched behind the work of enough rows, which beats meeting every step.
constexpr Index kMostStreamedCaches = 2, kLeastStreamingRows = 16;

Index RecurrentWeights(const Recurrent& layer) {
  return (layer.h_size() * layer.cell.gates + layer.projected) * layer.hidden;
}

// A chunk stays in cache if the layer is small. If not, it is long enough to pay for a pass over the weights.
Index ChunkRows(const Recurrent& layer) {
  const Index row_bytes = (layer.inputs + (layer.cell.gates + 1) * layer.hidden + 1) * kWordBytes;
  const Index weight_bytes = row_bytes * layer.hidden;
  if (weight_bytes > kCachesOfLargeWeights * L2Bytes()) return kMostChunkRows;
  return std::clamp(L2Bytes() / kChunksInL2 / row_bytes, kLeastChunkRows, kMostChunkRows);
}

}  // namespace

Sequences::Sequences(const Recurrent& layer, std::vector<Row> rows, Index lanes)
    : layer_(layer),
      rows_(std::move(rows)),
      capacity_(std::min(count() * rows_[0].length, std::max(ChunkRows(layer) * lanes, count()))) {
  if (layer.mask) ListTakenSteps();
}

void Sequences::ListTakenSteps() {
  taken_.resize(count() * (rows_[0].length + 1));
  for (Index row = 0; row < count(); ++row) {
    Step* step = &taken_[row * (rows_[0].length + 1)];
    for (Index passed = 0; passed < rows_[row].span; ++passed) {
      const Index time = layer_.reverse ? rows_[row].span - 1 - passed : passed;
      const bool reset = layer_.resets && layer_.resets[At(row, time)];
      step->cut |= reset && !layer_.reverse;
      if (layer_.mask[At(row, time)]) step++->time = time;
      step->cut |= reset && layer_.reverse;
    }
  }
}

Index Sequences::Running(Index step) const {
  return std::partition_point(rows_.begin(), rows_.end(), [&](const Row& row) { return row.length > step; }) -
         rows_.begin();
}

std::vector<Index> Sequences::ChunkBoundaries() const {
  std::vector<Index> boundaries;
  for (Index step = 0, rows = capacity_; step < rows_[0].length; ++step) {
    const Index running = Running(step);
    if (rows + running > capacity_) boundaries.push_back(step), rows = 0;
    rows += running;
  }
  boundaries.push_back(rows_[0].length);
  return boundaries;
}

Sequences::Chunk Sequences::ChunkOf(Index first_step, Index end_step) const {
  Chunk chunk{first_step, std::vector<Index>(end_step - first_step + 1)};
  for (Index step = 0; step < chunk.steps(); ++step)
    chunk.starts[step + 1] = chunk.starts[step] + Running(first_step + step);
  return chunk;
}

void Sequences::ForEach(Team& team, const Chunk& chunk, FunctionRef<void(Index, Index, Index)> body) const {
  // In the order that the sequences lie in memory.
  const auto visit = [&](Index row, Index step) { body(row, chunk.first_step + step, chunk.starts[step] + row); };
  if (layer_.time_major) {
    team.For(chunk.steps(), [&](Index step) {
      for (Index row = 0; row < chunk.Running(step); ++row) visit(row, step);
    });
  } else {
    team.For(chunk.Running(0), [&](Index row) {
      for (Index step = 0; step < chunk.steps() && row < chunk.Running(step); ++step) visit(row, step);
    });
  }
}

std::span<const char> Sequences::Records(Index step) const {
  if (!layer_.record || layer_.IsRagged() || step < 0) return {};
  return {reinterpret_cast<const char*>(Record(0, step)),
          size_t(count() * layer_.cell.slots * layer_.hidden * kWordBytes)};
}

void Sequences::ZeroPadding(Pointer sequence, Index width) const {
  for (Index row = 0; row < count() && sequence; ++row) {
    for (Index time = layer_.mask ? 0 : rows_[row].span; time < layer_.steps; ++time) {
      if (time < rows_[row].span && layer_.mask[At(row, time)]) continue;
      std::memset((sequence + At(row, time) * width).data, 0, width * SizeOf(sequence.type));
    }
  }
}

void Sequences::ZeroUnusedRecords() const {
  for (Index row = 0; row < count() && layer_.record; ++row) {
    for (Index step = rows_[row].length; step < layer_.steps; ++step) {
      std::fill_n(Record(row, step), layer_.cell.slots * layer_.hidden, 0);
    }
  }
}

void Sequences::LoadState(const float* from, Matrix to, Index size) const {
  for (Index row = 0; row < count(); ++row) {
    if (from)
      std::copy_n(from + rows_[row].index * size, size, to.Row(row).as<float>());
    else
      Zero(to, row, 0, size);
  }
}

void Sequences::StoreState(Matrix from, Index row, float* to, Index size) const {
  if (to) std::copy_n(from.Row(row).as<float>(), size, to + rows_[row].index * size);
}

Batch::Batch(const Backend& backend, const Recurrent& layer, int threads, Index summed_weights)
    : layer_(layer), rows_(layer.rows) {
  for (Index row = 0; row < layer.rows; ++row) {
    const Index span = layer.lengths ? std::clamp<Index>(layer.lengths[row], 0, layer.steps) : layer.steps;
    rows_[row] = {row, span, span};
    for (Index time = 0; time < span && layer.mask; ++time) rows_[row].length -= !layer.mask[layer.At(row, time)];
  }
  if (layer.IsRagged())
    std::stable_sort(rows_.begin(), rows_.end(), [](auto a, auto b) { return a.length > b.length; });

  const Index element_bytes = layer.compute == Type::kBf16 && backend.Find(DotKind::kBf16) ? 2 : 4;
  const Index caches = CeilDiv(RecurrentWeights(layer) * element_bytes + 1, L2Bytes());
  const Index worthwhile = std::max<Index>({layer.rows / kTileRows, std::min(layer.rows / 2, kFewThreads), 1});
  const Index streaming =
      caches <= kMostStreamedCaches ? std::min<Index>(threads, layer.rows / kLeastStreamingRows) : 0;
  const Index all_lanes = std::clamp<Index>(std::max(threads / caches, streaming), 1, worthwhile);
  parts_ = PartsWithSums(all_lanes, summed_weights), lanes_ = all_lanes / parts_;
  format_ = Weights::FormatFor(backend, layer.compute, CeilDiv(layer.rows, all_lanes));
}

// Sorted rows are dealt out in turn, so that each part gets its share of the long ones. Others stay with their
// neighbours.
void Batch::ForEachSequences(Index part, FunctionRef<void(const Sequences&)> body) const {
  const Index count = CeilDiv(layer_.rows - part, parts_), together = EvenPiece(count, kRowsTogether * lanes_);
  const Index start = layer_.IsRagged() ? part : layer_.rows / parts_ * part + std::min(part, layer_.rows % parts_);
  for (Index first = 0; first < count; first += together) {
    std::vector<Sequences::Row> rows(std::min(together, count - first));
    for (size_t row = 0; row < rows.size(); ++row)
      rows[row] = rows_[start + (first + row) * (layer_.IsRagged() ? parts_ : 1)];
    body(Sequences(layer_, std::move(rows), lanes_));
  }
}

void ForEachUnitRange(Team& team, const Recurrent& layer, Index rows, Index size,
                      FunctionRef<void(Index, Index)> body) {
  const Index threads =
      std::clamp<double>(StepWork(layer.cell, rows, layer.hidden, layer.projected) / kWorkPerMeeting, 1, team.size());
  if (threads == 1 || size <= kPanel) return body(0, size);
  const Index units = RoundUp(CeilDiv(size, threads), kPanel);
  team.For(CeilDiv(size, units), [&](Index range) { body(range * units, std::min(units, size - range * units)); });
}

}  // namespace jax_xsmm
