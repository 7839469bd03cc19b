// The passes of batch normalisation. All of them read memory in order, whatever the layout.
#pragma once

#include "kernels/activation.h"

namespace jax_xsmm {
namespace {

// The elements that are taken column by column. More rows spread the cost of the tables. A pass that writes float32 is
// bound by memory, and does better in order.
inline Index SpanOf(const Norm& norm) {
  return norm.period * (norm.period <= kPanel ? 64 : (norm.y || norm.dx) && norm.x.type == Type::kF32 ? 2 : 8);
}

// Calls body(first, end, position, lanes): the vectors at first, first + period, ... before `end` all take their
// per-channel values from `position` in the tables, which can so stay in registers.
template <class Body>
[[gnu::always_inline]] inline void ForEachColumn(const Norm& norm, const NormRange& range, const Body& body) {
  const Index period = norm.period, span = SpanOf(norm);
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

inline Index TableSize(const Norm& norm) { return norm.runs * norm.period + kPanel; }

// One vector's lanes of the full-sized arrays, which hold float32 or (as uint16_t) bfloat16.
// A core's own prefetcher keeps too few lines in flight to use the bandwidth that it could have.
template <class Element, class Lanes>
struct Elements {
  Lanes lanes;
  Index ahead;

  Vec Read(Pointer array, Index element) const {
    Fetch(array.as<Element>() + element + ahead);
    return LoadFloats(array.as<Element>() + element, lanes);
  }
  void Write(Pointer array, Index element, Vec value) const {
    Fetch(array.as<Element>() + element + ahead);
    StoreFloats(array.as<Element>() + element, value, lanes);
  }
};

// Calls body(first, end, position, elements) as ForEachColumn does, with the type of x chosen outside the loops.
template <class Body>
[[gnu::always_inline]] inline void ForEachTypedColumn(const Norm& norm, const NormRange& range, const Body& body) {
  const auto typed = [&]<class Element>(Element) {
    constexpr Index kPage = 4096 / sizeof(Element);
    const Index ahead = SpanOf(norm) < kPage || SpanOf(norm) > 16 * kPage ? kPage : SpanOf(norm);
    ForEachColumn(norm, range, [&](Index first, Index end, Index position, auto lanes) {
      body(first, end, position, Elements<Element, decltype(lanes)>{lanes, ahead});
    });
  };
  norm.x.type == Type::kF32 ? typed(float{}) : typed(uint16_t{});
}

// In double precision, and about a centre that is one of the values, the squares cannot cancel enough to matter.
[[gnu::flatten]] inline void Moments(const Norm& arguments, const NormRange& range, const double* centres,
                                     double* sums) {
  const Norm norm = arguments;  // A copy, which the stores cannot alias.
  const Index table = TableSize(norm);
  ForEachTypedColumn(norm, range, [&](Index first, Index end, Index position, auto elements) {
    const Wide centre = Wide::At(centres + position);
    Wide sum, squares;
    Vec count{};
    for (Index element = first; element < end; element += norm.period) {
      const Wide x = Wide::Of(elements.Read(norm.x, element));
      Wide offset{x.low - centre.low, x.high - centre.high};
      if (norm.mask) {
        const Vec counts = LoadFlags(norm.mask + element, elements.lanes) ? Splat(1) : Vec{};
        offset = {LowDoubles(counts) > 0 ? offset.low : Doubles{}, HighDoubles(counts) > 0 ? offset.high : Doubles{}};
        count += counts;
      }
      sum = {sum.low + offset.low, sum.high + offset.high};
      squares = {Fma(offset.low, offset.low, squares.low), Fma(offset.high, offset.high, squares.high)};
    }
    sum.AddTo(sums + position, elements.lanes);
    squares.AddTo(sums + table + position, elements.lanes);
    if (norm.mask) Wide::Of(count).AddTo(sums + 2 * table + position, elements.lanes);
  });
}

// The equations for the vectors that share one position in the tables.
template <class Function, class Access>
struct Column : Access {
  const Norm& norm;
  const NormRange& range;
  const Function function;
  Vec mean, multiplier, bias;

  Column(const Norm& norm, const NormRange& range, Function function, Index position, Access access)
      : Access(access),
        norm(norm),
        range(range),
        function(function),
        mean(LoadFloats(norm.mean + position, access.lanes)),
        multiplier(LoadFloats(norm.multiplier + position, access.lanes)),
        bias(LoadFloats(norm.bias + position, access.lanes)) {}

  Vec Centred(Index element) const { return this->Read(norm.x, element) - mean; }

  Vec Z(Index element, Vec centred) const {
    const Vec z = Fma(centred, multiplier, bias);
    return norm.residual ? z + this->Read(norm.residual, element) : z;
  }

  // Where dy is 0, so is dz: NaN in padding that the loss ignores must not spread.
  Vec Dz(Index element, Vec centred) const {
    const Vec dy = this->Read(norm.dy, element);
    if constexpr (__is_same(Function, Identity)) {
      return dy;
    } else if constexpr (__is_same(Function, Relu)) {
      if (range.positive) return LoadFlags(range.positive + (element - range.begin), this->lanes) ? dy : Vec{};
      return Relu::Backward(dy, Z(element, centred));
    } else {
      const Vec z = Z(element, centred);
      return dy != 0 ? function.Backward(dy, Function::kTraits.keeps_input ? z : function.Value(z)) : Vec{};
    }
  }
};

// Calls body(norm, activation, column, first, end, position) for each column of the range.
template <class Body>
[[gnu::always_inline]] inline void ForEachEquation(const Norm& arguments, const NormRange& given, const Body& body) {
  WithActivation(arguments.activation, [&](auto function) __attribute__((noinline, flatten)) {
    const Norm norm = arguments;
    const NormRange range = given;
    ForEachTypedColumn(norm, range, [&](Index first, Index end, Index position, auto elements) {
      body(norm, function, Column(norm, range, function, position, elements), first, end, position);
    });
  });
}

inline void Normalize(const Norm& arguments, const NormRange& range) {
  ForEachEquation(arguments, range, [](const Norm& norm, auto function, auto column, Index first, Index end, Index) {
    for (Index element = first; element < end; element += norm.period) {
      column.Write(norm.y, element, function.Value(column.Z(element, column.Centred(element))));
    }
  });
}

inline void GradientSums(const Norm& arguments, const NormRange& range, double* sums) {
  ForEachEquation(arguments, range,
                  [sums](const Norm& norm, auto, auto column, Index first, Index end, Index position) {
                    Vec sum{}, weighted{};
                    for (Index element = first; element < end; element += norm.period) {
                      const Vec centred = column.Centred(element), dz = column.Dz(element, centred);
                      sum += dz;
                      weighted = dz != 0 ? Fma(dz, centred, weighted) : weighted;
                    }
                    Wide::Of(sum).AddTo(sums + position, column.lanes);
                    Wide::Of(weighted).AddTo(sums + TableSize(norm) + position, column.lanes);
                  });
}

inline void NormGradient(const Norm& arguments, const NormRange& range) {
  ForEachEquation(arguments, range, [](const Norm& norm, auto, auto column, Index first, Index end, Index position) {
    const Vec shift = norm.shift ? LoadFloats(norm.shift + position, column.lanes) : Vec{};
    const Vec slope = norm.shift ? LoadFloats(norm.slope + position, column.lanes) : Vec{};
    const Vec unit = norm.unit ? LoadFloats(norm.unit + position, column.lanes) : Splat(1);
    for (Index element = first; element < end; element += norm.period) {
      const Vec centred = column.Centred(element), dz = norm.dy ? column.Dz(element, centred) : Vec{};
      if (norm.dresidual) column.Write(norm.dresidual, element, dz);
      if (!norm.dx) continue;
      Vec through_statistics = norm.shift ? Fma(slope, unit * centred, shift) : Vec{};
      if (norm.mask) through_statistics = LoadFlags(norm.mask + element, column.lanes) ? through_statistics : Vec{};
      column.Write(norm.dx, element, Fma(dz, column.multiplier, through_statistics));
    }
  });
}

[[gnu::flatten]] inline void PackSigns(Pointer values, uint8_t* bits, Index rows, Index columns) {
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
inline void UnpackSigns(const uint8_t* bits, uint8_t* positive, Index rows, Index columns) {
  const Index bytes = CeilDiv(columns, 8);
  for (Index row = 0; row < rows; ++row, bits += bytes, positive += columns) {
    // Each of eight copies of the byte keeps a different bit.
    for (Index i = 0; i < bytes; ++i)
      Store(positive + 8 * i, bits[i] * uint64_t{0x0101010101010101} & 0x8040201008040201);
  }
}

}  // namespace
}  // namespace jax_xsmm
