// Attention's running softmax and its gradient, on blocks of products that are in cache.
#pragma once

#include "kernels/activation.h"

namespace jax_xsmm {
namespace {

constexpr float kInfinity = __builtin_inff();

inline Words LaneNumbers() {
  Words numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

template <class Lanes>
inline Vec Within(Lanes lanes, Vec x, float beyond) {
  return lanes == kLanes ? x : LaneNumbers() < uint32_t(lanes) ? x : Splat(beyond);
}

// For x <= 0, or NaN.
inline Vec Exp(Vec x) {
  const Exponential e(x);
  return x < kLeastExponent ? Vec{} : Fma(e.power, e.rest, e.power);
}

template <class Lanes>
inline Vec LoadFloats(Grid grid, Index row, Index key, Lanes lanes) {
  return grid.key ? LoadFloats(grid.At(row, key), 0, lanes) : Splat(LoadFloats(grid.At(row, 0), 0, 1)[0]);
}

// What a row must heed. Each gets loops of its own.
enum class Heeds { kNothing, kBounds, kEverything };

// One query's share of `Scores`. Keys count from the first of the run.
template <Heeds kHeeds>
class ScoreRow {
 public:
  ScoreRow(const Scores& scores, Index row, Index first, Index end)
      : scores_(scores),
        row_(row),
        from_first_(LaneNumbers() - uint32_t(first)),
        open_keys_(Words{} + uint32_t(end > first ? end - first : 0)) {}

  template <class Lanes>
  Ints Open(Index key, Lanes lanes) const {
    return kHeeds == Heeds::kNothing ? ~Ints{}
                                     : And(from_first_ + uint32_t(key) < open_keys_, scores_.mask, key, lanes);
  }

  template <class Lanes>
  Ints Kept(Ints open, Index key, Lanes lanes) const {
    return And(scores_.scoring.drops_shut ? open : ~Ints{}, scores_.keep, key, lanes);
  }

  template <class Lanes>
  Vec Score(Vec product, Ints open, Index key, Lanes lanes) const {
    const Vec scaled = product * scores_.scoring.scale, fill = Splat(scores_.scoring.fill);
    if (kHeeds != Heeds::kEverything) return open ? scaled : fill;
    const Shutting shutting = scores_.scoring.shutting;
    const Vec score = open ? scaled : shutting == Shutting::kAdds ? scaled + fill : fill;
    if (!scores_.bias) return score;
    const Vec biased = score + LoadFloats(scores_.bias, row_, scores_.first_key + key, lanes);
    return shutting != Shutting::kReplacesScore ? biased : open ? biased : fill;
  }

 private:
  template <class Lanes>
  Ints And(Ints others, Grid flags, Index key, Lanes lanes) const {
    if (kHeeds != Heeds::kEverything || !flags) return others;
    const uint8_t* const own = flags.origin.as<uint8_t>() + row_ * flags.query;
    return others & ((flags.key ? Widen(Load<Bytes>(own + scores_.first_key + key, lanes)) : Words{} + *own) != 0);
  }

  const Scores& scores_;
  const Index row_;
  const Words from_first_, open_keys_;
};

template <class Body>
[[gnu::always_inline]] inline void ForEachScoreRow(const Scores& scores, const Body& body) {
  const bool has_grids = scores.mask || scores.bias || scores.keep;
  for (Index row = 0; row < scores.queries; ++row) {
    const int32_t* const bounds = scores.bounds.At(row, 0).template as<int32_t>();
    const Index first = bounds && bounds[0] > scores.first_key ? bounds[0] - scores.first_key : 0;
    const Index end = bounds ? bounds[1] - scores.first_key : scores.keys;
    if (!has_grids && first == 0 && end >= scores.keys) {
      body(row, ScoreRow<Heeds::kNothing>(scores, row, first, end));
    } else if (!has_grids && scores.scoring.shutting != Shutting::kAdds) {
      body(row, ScoreRow<Heeds::kBounds>(scores, row, first, end));
    } else {
      body(row, ScoreRow<Heeds::kEverything>(scores, row, first, end));
    }
  }
}

inline float* RowOf(Matrix floats, Index row) { return floats.origin.as<float>() + row * floats.stride; }

[[gnu::flatten]] inline void WeighScores(const Scores& arguments, Matrix sums, Index width) {
  const Scores scores = arguments;  // A copy, which the stores cannot alias.
  const bool drops = scores.keep || scores.scoring.drops_shut;
  // In two loops over the rows, so that short ones need not wait for their maxima.
  ForEachScoreRow(scores, [&](Index row, const auto& own) {
    float* const products = RowOf(scores.products, row);
    RowSoftmax& softmax = scores.softmax[row];
    Vec maxima = Splat(softmax.largest);
    ForEachVector(scores.keys, [&](Index key, auto lanes) {
      const Vec score =
          Within(lanes, own.Score(Load<Vec>(products + key), own.Open(key, lanes), key, lanes), -kInfinity);
      Store(products + key, score);
      maxima = AtLeast(maxima, score);
    });
    const float largest = MaxOfLanes(maxima);
    if (softmax.sum != 0 && largest != softmax.largest) {
      const Vec factor = Exp(Splat(softmax.largest - largest));
      float* const earlier = RowOf(sums, row);
      ForEachVector(width,
                    [&](Index i, auto lanes) { Store(earlier + i, Load<Vec>(earlier + i, lanes) * factor, lanes); });
      softmax.sum *= factor[0];
    }
    softmax.largest = largest;
  });
  ForEachScoreRow(scores, [&](Index row, const auto& own) {
    float* const weights = RowOf(scores.products, row);
    const Vec largest = Splat(scores.softmax[row].largest);
    Vec sum{};
    ForEachVector(scores.keys, [&](Index key, auto lanes) {
      const Vec weight = Exp(Load<Vec>(weights + key) - largest);
      sum += weight;
      Store(weights + key, !drops ? weight : own.Kept(own.Open(key, lanes), key, lanes) ? weight : Vec{});
    });
    scores.softmax[row].sum += SumOfLanes(sum);
  });
}

[[gnu::flatten]] inline void FinishRows(const RowSoftmax* softmax, float gain, bool drops, Matrix sums, Matrix y,
                                        Index rows, Index width) {
  for (Index row = 0; row < rows; ++row) {
    const Vec sum = Splat(softmax[row].sum / gain);  // Dividing keeps the mean of whole numbers whole.
    const float* const own = RowOf(sums, row);
    const Pointer to = y.Row(row);
    ForEachVector(width, [&](Index i, auto lanes) {
      const Vec total = Load<Vec>(own + i, lanes);
      const Vec mean = total / sum;
      StoreFloats(to, i, !drops ? mean : total == 0 ? total : mean, lanes);
    });
  }
}

[[gnu::flatten]] inline void WeighScoresBackward(const Scores& arguments, Matrix gradients, const float* means,
                                                 Grid dbias) {
  const Scores scores = arguments;
  const Scoring scoring = scores.scoring;
  const bool drops = scores.keep || scoring.drops_shut;
  const Ints moves_product = Ints{} - (scoring.shutting == Shutting::kAdds);
  const Ints moves_bias = Ints{} - (scoring.shutting != Shutting::kReplacesScore);
  ForEachScoreRow(scores, [&](Index row, const auto& own) {
    float* const products = RowOf(scores.products, row);
    float* const gradient = gradients ? RowOf(gradients, row) : nullptr;
    float* const bias_sums = dbias.At(row, scores.first_key).template as<float>();
    // The sum is below 1 only if every score is -infinity.
    const Vec largest = Splat(scores.softmax[row].largest),
              inverse = Splat(1 / (scores.softmax[row].sum < 1 ? 1 : scores.softmax[row].sum));
    const Vec mean = Splat(gradient ? means[row] : 0);
    ForEachVector(scores.keys, [&](Index key, auto lanes) {
      const Ints open = own.Open(key, lanes);
      const Vec share = Exp(AtMost(own.Score(Load<Vec>(products + key), open, key, lanes) - largest, Vec{})) * inverse;
      const auto dropped = [&](Vec x) { return !drops ? x : own.Kept(open, key, lanes) ? x * scoring.gain : Vec{}; };
      Store(products + key, dropped(share));
      if (!gradient) return;
      const Vec dscore = share * (dropped(Load<Vec>(gradient + key)) - mean);
      Store(gradient + key, open | moves_product ? dscore * scoring.scale : Vec{});
      if (!bias_sums) return;
      const Vec term = open | moves_bias ? dscore : Vec{};
      if (dbias.key)
        Store(bias_sums + key, Load<Vec>(bias_sums + key, lanes) + term, lanes);
      else
        *bias_sums += SumOfLanes(Within(lanes, term, 0));
    });
  });
}

[[gnu::flatten]] inline void DotRows(Matrix left, Matrix right, Index rows, Index width, float* dots) {
  for (Index row = 0; row < rows; ++row) {
    Vec sum{};
    ForEachVector(width, [&](Index i, auto lanes) {
      sum = Fma(LoadFloats(left.Row(row), i, lanes), LoadFloats(right.Row(row), i, lanes), sum);
    });
    dots[row] = SumOfLanes(sum);
  }
}

inline Vec Raised(Vec maxima, Vec x) { return x == x ? AtLeast(maxima, x) : Splat(kInfinity); }

[[gnu::flatten]] inline void ColumnMaxima(Grid grid, Index rows, Index columns, float* maxima) {
  for (Index row = 0; row < (grid.query ? rows : 1); ++row) {
    ForEachVector(columns, [&](Index i, auto lanes) {
      Store(maxima + i, Raised(Load<Vec>(maxima + i, lanes), LoadFloats(grid, row, i, lanes)), lanes);
    });
  }
}

[[gnu::flatten]] inline float LargestMagnitude(Matrix matrix, Index rows, Index columns) {
  Vec maxima{};
  for (Index row = 0; row < rows; ++row) {
    ForEachVector(columns, [&](Index i, auto lanes) {
      maxima = Raised(maxima, Vec(Words(LoadFloats(matrix.Row(row), i, lanes)) & 0x7FFFFFFF));
    });
  }
  return MaxOfLanes(maxima);
}

}  // namespace
}  // namespace jax_xsmm
