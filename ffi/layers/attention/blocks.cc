#include "layers/attention/blocks.h"

#include <cmath>
#include <cstring>

#include "base/scratch.h"
#include "gemm/blocking.h"
#include "gemm/weights.h"
#include "layers/attention/tuning.h"

namespace jax_xsmm {
namespace {

constexpr double kRoundingMargin = 1.02;  // For operands that are rounded to bfloat16.

Index BlockQueries(const Attention& attention) {
  const bool may_be_causal = attention.bounds.query || attention.mask.query;
  const Index rows = attention.queries > kMostShortQueries ? kLongBlockRows
                     : may_be_causal                       ? kCausalBlockRows
                                                           : kShortBlockRows;
  return std::max<Index>(std::min(rows / std::max<Index>(attention.group(), 1), attention.queries), 1);
}

float Reach(const Backend& backend, const Attention& attention, Index example, Index key_head) {
  if (!attention.bias && attention.scoring.shutting != Shutting::kAdds) return 0;
  const auto largest = [&](Heads heads, Index head, Index rows) {
    return backend.attention.largest_magnitude(heads.Of(example, head), rows, attention.depth);
  };
  float query = 0;
  for (Index member = 0; member < attention.group(); ++member) {
    query = std::max(query, largest(attention.query, key_head * attention.group() + member, attention.queries));
  }
  const float key = largest(attention.key, key_head, attention.keys);
  return float(kRoundingMargin) * std::abs(attention.scoring.scale) * attention.depth * query * key;
}

}  // namespace

Format PanelFormat(const Backend& backend, Type compute) {
  return Weights::FormatFor(backend, compute, kShortBlockRows);
}

KeyHead::KeyHead(const Backend& backend, const Attention& attention, Index index, RowSoftmax* softmax)
    : backend(backend),
      attention(attention),
      example(index / attention.key_heads),
      key_head(index % attention.key_heads),
      block_queries(BlockQueries(attention)),
      softmax(softmax),
      reach(Reach(backend, attention, example, key_head)) {}

Scores QueryBlock::ScoresOf(Index member, const Span& span, Matrix products) const {
  return {queries_,
          span.first,
          span.keys,
          attention_.scoring,
          In(attention_.bounds, member),
          In(attention_.mask, member),
          In(attention_.bias, member),
          In(attention_.keep, member),
          Softmax(member),
          In(products, member)};
}

Matrix QueryBlock::Gather(Heads from, Pointer buffer, Index width) const {
  if (attention_.group() == 1 && attention_.keys <= kMostKeysInPlace && from.data.type == buffer.type)
    return In(from, 0);
  for (Index member = 0; member < attention_.group(); ++member) {
    head_.backend.convert(In(from, member), In(Matrix{buffer, width}, member), queries_, width);
  }
  return {buffer, width};
}

void QueryBlock::Finish(Matrix sums, Heads y, Heads unrounded) const {
  const bool drops = attention_.keep || attention_.scoring.drops_shut || attention_.keys == 0;
  for (Index member = 0; member < attention_.group(); ++member) {
    for (const Heads& result : {y, unrounded}) {
      if (!result) continue;
      head_.backend.attention.finish(Softmax(member), attention_.scoring.gain, drops, In(sums, member),
                                     In(result, member), queries_, attention_.width);
    }
  }
}

double QueryBlock::Survey(Index begin, Index keys, uint8_t* open_panels) const {
  const auto members = [&](const Table& table) { return !table ? 0 : table.head ? attention_.group() : 1; };
  Index first = attention_.bounds ? keys : 0, end = keys - first;
  for (Index member = 0; member < members(attention_.bounds); ++member) {
    const Grid bounds = In(attention_.bounds, member);
    for (Index row = 0; row < queries_; ++row) {
      const int32_t* const own = bounds.At(row, 0).as<int32_t>();
      const Index own_first = std::max<Index>(own[0] - begin, 0), own_end = std::min(own[1] - begin, keys);
      if (own_first < own_end) first = std::min(first, own_first), end = std::max(end, own_end);
    }
  }

  const Scratch flags(attention_.mask ? keys : 0, Type::kU8), maxima(attention_.bias ? keys : 0);
  uint8_t* const __restrict any = flags.as<uint8_t>();
  if (any) std::memset(any, 0, keys);
  for (Index member = 0; member < members(attention_.mask); ++member) {
    const Grid mask = In(attention_.mask, member);
    for (Index row = 0; row < (mask.query ? queries_ : 1); ++row) {
      const uint8_t* const own = mask.At(row, begin).as<uint8_t>();
      if (!mask.key && *own) std::memset(any, 1, keys);
      for (Index key = first; key < end && mask.key; ++key) any[key] |= own[key];
    }
  }

  float* const biases = maxima.as();
  if (biases) std::fill_n(biases, keys, -INFINITY);
  for (Index member = 0; member < members(attention_.bias); ++member) {
    const Grid bias = In(attention_.bias, member);
    head_.backend.attention.column_maxima({bias.At(0, begin), bias.query, bias.key}, queries_, keys, biases);
  }

  const Scoring& scoring = attention_.scoring;
  double highest = scoring.fill + (scoring.shutting == Shutting::kAdds ? head_.reach : 0);
  if (biases && scoring.shutting != Shutting::kReplacesScore) highest += *std::max_element(biases, biases + keys);
  if (!attention_.bounds && !any) highest = -INFINITY;
  for (Index panel = 0; panel < CeilDiv(keys, kPanel); ++panel) {
    const Index from = std::max(panel * kPanel, first), to = std::min((panel + 1) * kPanel, end);
    open_panels[panel] = from < to && (!any || std::any_of(any + from, any + to, [](uint8_t flag) { return flag; }));
    if (!open_panels[panel] || !biases) continue;
    if (const float bias = *std::max_element(biases + from, biases + to); bias < kFaintBias) {
      open_panels[panel] = false;
      // A NaN stays, and has weight.
      if (const double bound = double(bias) + head_.reach; bound > highest || std::isnan(bound)) highest = bound;
    }
  }
  return highest;
}

bool QueryBlock::HasWeight(double score) const {
  // Large scores are rounded coarsely, so those just below the maximum may have become equal to it.
  const double highest = score > 0 ? score * kRoundingMargin : score / kRoundingMargin;
  for (Index member = 0; member < attention_.group(); ++member) {
    for (Index row = 0; row < queries_; ++row) {
      if (!(highest - Softmax(member)[row].largest < kLeastExponent)) return true;
    }
  }
  return false;
}

void QueryBlock::ForEachSpan(Index begin, Index end, Index most, FunctionRef<void(const Span&)> body) const {
  const Index panels = CeilDiv(end - begin, kPanel);
  const Scratch buffer(panels, Type::kU8);
  uint8_t* const open = buffer.as<uint8_t>();
  const double highest = panels ? Survey(begin, end - begin, open) : 0;
  const auto run = [&](uint8_t kind, bool alike) {
    for (uint8_t *from = open, *to = open; (from = std::find(to, open + panels, kind)) != open + panels;) {
      to = std::find(from, open + panels, !kind);
      const Index first = begin + (from - open) * kPanel, last = std::min(end, begin + (to - open) * kPanel);
      const Index piece = EvenPiece(last - first, most, kPanel);
      for (Index key = first; key < last; key += piece) body({key, std::min(piece, last - key), alike});
    }
  };
  run(true, false);
  if (std::count(open, open + panels, false) && HasWeight(highest)) {
    run(false, !attention_.bias && !attention_.keep && attention_.scoring.shutting != Shutting::kAdds);
  }
}

}  // namespace jax_xsmm
