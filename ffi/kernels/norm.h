// The passes of batch normalisation. All of them read memory in order, whatever the layout.
#pragma once

#include "kernels/activation.h"

namespace jax_xsmm {
namespace {

// Calls body(first, end, position, lanes): the vectors at first, first + period, ... before `end` all take their
// per-channel values from `position` in the tables, which can so stay in registers.
template <class Body>
[[gnu::always_inline]] inline void ForEachColumn(const Norm& norm, const NormRange& range, const Body& body) {
  const Index period = norm.period, span = period * (period <= kLanes ? 64 : 4);
  Index run = range.begin / norm.run % norm.runs, run_end = (range.begin / norm.run + 1) * norm.run;
  Index phase = range.begin % norm.run % period;
  for (Index element = range.begin; element < range.end;) {
    const Index left = Min(run_end, range.end) - element;
    // Whole periods if there are any, or else what remains of this one.
    const bool whole = phase == 0 && left >= period;
    const Index width = whole ? period : Min(left, period - phase);
    const Index length = !whole ? width : left >= span ? span : uint64_t(left) / uint64_t(period) * period;
    ForEachVector(width,
                  [&](Index i, auto lanes) { body(element + i, element + length, run * period + phase + i, lanes); });
    element += length;
    phase = 0;
    if (element == run_end) {
      run_end += norm.run;
      run = run + 1 == norm.runs ? 0 : run + 1;
    }
  }
}

template <class Lanes>
inline Ints LoadFlags(const uint8_t* flags, Lanes lanes) {
  return Widen(Load<Bytes>(flags, lanes)) != 0;
}

// A vector in double precision.
struct Wide {
  Doubles low{}, high{};

  static Wide Of(Vec x) { return {LowDoubles(x), HighDoubles(x)}; }
  static Wide At(const double* table) { return {Load<Doubles>(table), Load<Doubles>(table + kLanes / 2)}; }

  // Tables of doubles are padded, so that they can be read and written in whole vectors.
  template <class Lanes>
  void AddTo(double* table, Lanes lanes) const {
    const Wide old = At(table);
    Wide total{old.low + low, old.high + high};
    if (lanes < kLanes) {
      Doubles lane{};
      for (int i = 0; i < kLanes / 2; ++i) lane[i] = i;
      total = {lane < double(lanes) ? total.low : old.low, lane < double(lanes - kLanes / 2) ? total.high : old.high};
    }
    Store(table, total.low);
    Store(table + kLanes / 2, total.high);
  }
};

inline Index TableSize(const Norm& norm) { return norm.runs * norm.period + kPanel; }

// In double precision, and about a centre that is one of the values, the squares cannot cancel enough to matter.
[[gnu::flatten]] void Moments(const Norm& arguments, const NormRange& range, const double* centres, double* sums) {
  const Norm norm = arguments;  // A copy, which the stores cannot alias.
  const Index table = TableSize(norm);
  ForEachColumn(norm, range, [&](Index first, Index end, Index position, auto lanes) {
    const Wide centre = Wide::At(centres + position);
    Wide sum, squares;
    Vec count{};
    for (Index element = first; element < end; element += norm.period) {
      const Wide x = Wide::Of(LoadFloats(norm.x, element, lanes));
      Wide offset{x.low - centre.low, x.high - centre.high};
      if (norm.mask) {
        const Vec counts = LoadFlags(norm.mask + element, lanes) ? Splat(1) : Vec{};
        offset = {LowDoubles(counts) > 0 ? offset.low : Doubles{}, HighDoubles(counts) > 0 ? offset.high : Doubles{}};
        count += counts;
      }
      sum = {sum.low + offset.low, sum.high + offset.high};
      squares = {Fma(offset.low, offset.low, squares.low), Fma(offset.high, offset.high, squares.high)};
    }
    sum.AddTo(sums + position, lanes);
    squares.AddTo(sums + table + position, lanes);
    if (norm.mask) Wide::Of(count).AddTo(sums + 2 * table + position, lanes);
  });
}

// The equations for the vectors that share one position in the tables.
template <class Function, class Lanes>
struct Column {
  const Norm& norm;
  const NormRange& range;
  Lanes lanes;
  Vec mean, multiplier, bias;

  Column(const Norm& norm, const NormRange& range, Function, Index position, Lanes lanes)
      : norm(norm),
        range(range),
        lanes(lanes),
        mean(LoadFloats(norm.mean + position, lanes)),
        multiplier(LoadFloats(norm.multiplier + position, lanes)),
        bias(LoadFloats(norm.bias + position, lanes)) {}

  Vec Centred(Index element) const { return LoadFloats(norm.x, element, lanes) - mean; }

  Vec Z(Index element, Vec centred) const {
    const Vec z = Fma(centred, multiplier, bias);
    return norm.residual ? z + LoadFloats(norm.residual, element, lanes) : z;
  }

  // Where dy is 0, so is dz: NaN in padding that the loss ignores must not spread.
  Vec Dz(Index element, Vec centred) const {
    const Vec dy = LoadFloats(norm.dy, element, lanes);
    if (__is_same(Function, Identity)) return dy;
    if (range.positive) return LoadFlags(range.positive + (element - range.begin), lanes) ? dy : Vec{};
    const Vec z = Z(element, centred);
    return dy != 0 ? Function::Backward(dy, Function::kKeepsInput ? z : Function::Value(z)) : Vec{};
  }
};

[[gnu::flatten]] void Normalize(const Norm& arguments, const NormRange& range) {
  const Norm norm = arguments;
  WithActivation(norm.activation, [&](auto function) {
    ForEachColumn(norm, range, [&](Index first, Index end, Index position, auto lanes) {
      const Column column(norm, range, function, position, lanes);
      for (Index element = first; element < end; element += norm.period) {
        StoreFloats(norm.y, element, function.Value(column.Z(element, column.Centred(element))), lanes);
      }
    });
  });
}

[[gnu::flatten]] void GradientSums(const Norm& arguments, const NormRange& given, double* sums) {
  const Norm norm = arguments;
  const NormRange range = given;
  WithActivation(norm.activation, [&](auto function) {
    ForEachColumn(norm, range, [&](Index first, Index end, Index position, auto lanes) {
      const Column column(norm, range, function, position, lanes);
      Vec sum{}, weighted{};
      for (Index element = first; element < end; element += norm.period) {
        const Vec centred = column.Centred(element), dz = column.Dz(element, centred);
        sum += dz;
        weighted = dz != 0 ? Fma(dz, centred, weighted) : weighted;
      }
      Wide::Of(sum).AddTo(sums + position, lanes);
      Wide::Of(weighted).AddTo(sums + TableSize(norm) + position, lanes);
    });
  });
}

[[gnu::flatten]] void NormGradient(const Norm& arguments, const NormRange& given) {
  const Norm norm = arguments;
  const NormRange range = given;
  WithActivation(norm.activation, [&](auto function) {
    ForEachColumn(norm, range, [&](Index first, Index end, Index position, auto lanes) {
      const Column column(norm, range, function, position, lanes);
      const Vec shift = norm.shift ? LoadFloats(norm.shift + position, lanes) : Vec{};
      const Vec slope = norm.shift ? LoadFloats(norm.slope + position, lanes) : Vec{};
      for (Index element = first; element < end; element += norm.period) {
        const Vec centred = column.Centred(element), dz = norm.dy ? column.Dz(element, centred) : Vec{};
        if (norm.dresidual) StoreFloats(norm.dresidual, element, dz, lanes);
        if (!norm.dx) continue;
        Vec through_statistics = norm.shift ? Fma(slope, centred, shift) : Vec{};
        if (norm.mask) through_statistics = LoadFlags(norm.mask + element, lanes) ? through_statistics : Vec{};
        StoreFloats(norm.dx, element, Fma(dz, column.multiplier, through_statistics), lanes);
      }
    });
  });
}

[[gnu::flatten]] void PackSigns(Pointer values, uint8_t* bits, Index rows, Index columns) {
  for (Index row = 0; row < rows; ++row, bits += CeilDiv(columns, 8)) {
    ForEachVector(columns, [&](Index i, auto lanes) {
      const unsigned signs = PositiveBits(LoadFloats(values, row * columns + i, lanes));
      uint8_t* own = bits + uint64_t(i) / 8;
      own[0] = kLanes < 8 && i % 8 ? own[0] | signs << 4 : signs;
      if (lanes > 8) own[1] = signs >> 8;
    });
  }
}

// Writes up to seven bytes past the end.
void UnpackSigns(const uint8_t* bits, uint8_t* positive, Index rows, Index columns) {
  const Index bytes = CeilDiv(columns, 8);
  for (Index row = 0; row < rows; ++row, bits += bytes, positive += columns) {
    // Each of eight copies of the byte keeps a different bit.
    for (Index i = 0; i < bytes; ++i)
      Store(positive + 8 * i, bits[i] * uint64_t{0x0101010101010101} & 0x8040201008040201);
  }
}

}  // namespace
}  // namespace jax_xsmm
