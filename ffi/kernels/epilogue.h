// Element-wise passes over a block that is still in cache.
#pragma once

#include "kernels/activation.h"

namespace jax_xsmm {
namespace {

// Rounds half to even, saturates, and takes NaN to 0.
inline Words ToIntegers(Vec x, float low, float high) {
  x = AtMost(AtLeast(x == x ? x : Vec{}, Splat(low)), Splat(high));
  const Vec rounder = Vec((Words(x) & 0x80000000) | Words(Splat(0x1p23f)));
  x = Vec(Words(x) & 0x7FFFFFFF) < 0x1p23f ? x + rounder - rounder : x;
  const Ints too_large = x >= 0x1p31f;  // The largest int32 is no float32.
  return Words(too_large ? Ints{} + INT32_MAX : __builtin_convertvector(too_large ? Vec{} : x, Ints));
}

template <class From, class To>
inline void ConvertFloats(Matrix from, Matrix to, Index rows, Index columns) {
  // The bfloat16 is what lies in memory. A long row is followed by more of it, and short ones by more rows.
  const Matrix halves = sizeof(From) == 2 ? from : to;
  const Index ahead = columns < 1024 ? (1024 / (columns + 1) + 1) * halves.stride : 2048;
  for (Index row = 0; row < rows; ++row) {
    const From* const source = from.origin.as<From>() + row * from.stride;
    To* const target = to.origin.as<To>() + row * to.stride;
    ForEachVector(columns, [&](Index i, auto lanes) {
      Fetch(halves.origin.as<uint16_t>() + row * halves.stride + ahead + i);
      StoreFloats(target + i, LoadFloats(source + i, lanes), lanes);
    });
  }
}

[[gnu::flatten]] inline void Convert(Matrix from, Matrix to, Index rows, Index columns) {
  const auto each = [&](auto store) {
    for (Index row = 0; row < rows; ++row) {
      const Pointer source = from.Row(row), target = to.Row(row);
      ForEachVector(columns, [&](Index i, auto lanes) {
        const Vec x = source.type == Type::kS32
                          ? __builtin_convertvector(Load<Ints>(source.as<int32_t>() + i, lanes), Vec)
                          : LoadFloats(source, i, lanes);
        store(target, i, x, lanes);
      });
    }
  };
  if (to.origin.type == from.origin.type && from.origin.data != to.origin.data) {
    for (Index row = 0; row < rows && columns; ++row) {
      __builtin_memcpy(to.Row(row).data, from.Row(row).data, columns * SizeOf(to.origin.type));
    }
  } else if (from.origin.type == Type::kF32 && to.origin.type == Type::kBf16) {
    ConvertFloats<float, uint16_t>(from, to, rows, columns);
  } else if (from.origin.type == Type::kBf16 && to.origin.type == Type::kF32) {
    ConvertFloats<uint16_t, float>(from, to, rows, columns);
  } else if (to.origin.type == Type::kS32) {
    each([](Pointer target, Index i, Vec x, auto lanes) {
      Store(target.as<int32_t>() + i, ToIntegers(x, -0x1p31f, 0x1p31f), lanes);
    });
  } else if (SizeOf(to.origin.type) == 1) {
    const float low = to.origin.type == Type::kS8 ? -128 : 0;
    each([low](Pointer target, Index i, Vec x, auto lanes) {
      Store(target.as<uint8_t>() + i, ToBytes(ToIntegers(x, low, low + 255)), lanes);
    });
  } else {
    each([](Pointer target, Index i, Vec x, auto lanes) { StoreFloats(target, i, x, lanes); });
  }
}

template <class Lanes>
inline Vec LoadAt(Matrix floats, Index row, Index column, Lanes lanes) {
  return LoadFloats(floats.origin, row * floats.stride + column, lanes);
}
template <class Lanes>
inline void StoreAt(Matrix floats, Index row, Index column, Vec x, Lanes lanes) {
  if (floats) StoreFloats(floats.origin, row * floats.stride + column, x, lanes);
}
inline void FetchAt(Matrix floats, Index row, Index column) {
  const Index bytes = (row * floats.stride + column) * (floats.origin.type == Type::kF32 ? 4 : 2);
  if (floats) Fetch(floats.origin.as<char>() + bytes);
}

// Rows of a block lie too far apart for a core's own prefetcher. This many hold about 4 KiB.
constexpr Index RowsAhead(Index columns) { return 1024 / (columns + 1) + 1; }

template <class Function>
[[gnu::always_inline]] inline void EpilogueOfRows(const Function function, const Epilogue steps, Matrix sums,
                                                  Index rows, Index columns) {
  const Index ahead = RowsAhead(columns);
  for (Index row = 0; row < rows; ++row) {
    float *const own = sums.Row(row).as<float>(), *const product = steps.product.Row(row).as<float>(),
                 *const kept = steps.kept.Row(row).as<float>();
    ForEachVector(columns, [&](Index i, auto lanes) {
      Vec z = LoadFloats(own + i, lanes);
      if (steps.shift) z += LoadFloats(steps.shift + i, lanes);
      if (product) Store(product + i, z, lanes);
      const Vec bias = steps.bias ? LoadFloats(steps.bias + i, lanes) : Splat(-0.f);
      if (steps.scale || steps.bias) z = steps.scale ? Fma(z, LoadFloats(steps.scale + i, lanes), bias) : z + bias;
      if (steps.residual) FetchAt(steps.residual, row + ahead, i), z += LoadAt(steps.residual, row, i, lanes);
      Vec y = function.Value(z);
      if (kept) Store(kept + i, Function::kTraits.keeps_input ? z : y, lanes);
      if (steps.gate) FetchAt(steps.gate, row + ahead, i), y *= LoadAt(steps.gate, row, i, lanes);
      Store(own + i, y, lanes);
    });
  }
}

// These two are so cheap that branches would dominate, so they get copies of their loops without some of those.
template <class Function>
constexpr bool kIsCheap = __is_same(Function, Identity) || __is_same(Function, Relu);

inline void RunEpilogue(const Epilogue& steps, Matrix sums, Index rows, Index columns) {
  WithActivation(steps.activation, [&]<class Function>(Function function) __attribute__((noinline, flatten)) {
    if (steps.IsPlain() && !steps.bias && !steps.kept) return EpilogueOfRows(function, {}, sums, rows, columns);
    if (kIsCheap<Function> && steps.IsPlain()) {
      return EpilogueOfRows(function, {.bias = steps.bias, .kept = steps.kept}, sums, rows, columns);
    }
    EpilogueOfRows(function, steps, sums, rows, columns);
  });
}

template <class Function>
[[gnu::always_inline]] inline void GradientOfRows(const Function function, const Epilogue steps,
                                                  const EpilogueGradients to, Index rows, Index columns) {
  constexpr Index kRowsAtOnce = 4;
  const Index ahead = RoundUp(RowsAhead(columns), kRowsAtOnce);
  for (Index first = 0; first < rows; first += kRowsAtOnce) {
    const Index end = Min(rows, first + kRowsAtOnce);
    ForEachVector(columns, [&](Index i, auto lanes) {
      Vec dbias{}, dscale{};
      for (Index row = first; row < end; ++row) {
        if (const Index next = row + ahead; i % kPanel == 0 && next < rows) {
          FetchAt(to.dy, next, i), FetchAt(steps.kept, next, i), FetchAt(to.dsums, next, i);
          FetchAt(steps.gate, next, i), FetchAt(to.dgate, next, i), FetchAt(steps.product, next, i);
        }
        const Vec kept = steps.kept ? LoadAt(steps.kept, row, i, lanes) : Vec{};
        Vec gradient = LoadAt(to.dy, row, i, lanes);
        if (to.dgate) {
          StoreAt(to.dgate, row, i, gradient * (Function::kTraits.keeps_input ? function.Value(kept) : kept), lanes);
        }
        if (steps.gate) gradient *= LoadAt(steps.gate, row, i, lanes);
        gradient = function.Backward(gradient, kept);
        StoreAt(to.dresidual, row, i, gradient, lanes);
        dbias += gradient;
        if (to.dscale) dscale = Fma(gradient, LoadAt(steps.product, row, i, lanes), dscale);
        StoreAt(to.dsums, row, i, steps.scale ? gradient * LoadFloats(steps.scale + i, lanes) : gradient, lanes);
      }
      if (to.dbias) Wide::Of(dbias).AddTo(to.dbias + i, lanes);
      if (to.dscale) Wide::Of(dscale).AddTo(to.dscale + i, lanes);
    });
  }
}

inline void EpilogueGradient(const Epilogue& steps, const EpilogueGradients& to, Index rows, Index columns) {
  WithActivation(steps.activation, [&]<class Function>(Function function) __attribute__((noinline, flatten)) {
    const Matrix dy = to.dy, kept = steps.kept, dsums = to.dsums;
    const auto all = [&](Type type) {
      return kept && dsums && dy.origin.type == type && kept.origin.type == type && dsums.origin.type == type;
    };
    const auto plainly = [&](Matrix kept, Matrix dsums) {
      GradientOfRows(function, {.kept = kept}, {.dy = dy, .dsums = dsums, .dbias = to.dbias}, rows, columns);
    };
    if (kIsCheap<Function> && steps.IsPlain() && !to.dresidual) {
      if (__is_same(Function, Identity) && !dsums && dy.origin.type == Type::kF32) return plainly({}, {});
      if (__is_same(Function, Relu) && all(Type::kF32)) return plainly(kept, dsums);
      if (__is_same(Function, Relu) && all(Type::kBf16)) return plainly(kept, dsums);
      return plainly(kept, dsums);
    }
    GradientOfRows(function, steps, to, rows, columns);
  });
}

[[gnu::flatten]] inline void Combine(BinaryOp op, Matrix values, float factor, Matrix operand, Index column_stride,
                                     Index rows, Index columns) {
  const auto each = [&](auto function) {
    for (Index row = 0; row < rows; ++row) {
      float *const own = values.Row(row).as<float>(), *const other = operand.Row(row).as<float>();
      ForEachVector(columns, [&](Index i, auto lanes) {
        const Vec right = column_stride ? LoadFloats(other + i, lanes) : Splat(*other);
        Store(own + i, function(LoadFloats(own + i, lanes), right * factor), lanes);
      });
    }
  };
  switch (op) {
    case BinaryOp::kAdd:
      return each([](Vec a, Vec b) { return a + b; });
    case BinaryOp::kMultiply:
      return each([](Vec a, Vec b) { return a * b; });
    case BinaryOp::kMax:
      return each([](Vec a, Vec b) { return b == b ? AtLeast(a, b) : b; });
    case BinaryOp::kMin:
      return each([](Vec a, Vec b) { return b == b ? AtMost(a, b) : b; });
  }
}

inline uint32_t SumBytes(Matrix bytes, Index rows, Index columns) {
  constexpr Index kBytes = sizeof(Words);
  const uint32_t flip = bytes.origin.type == Type::kS8 ? 0x80808080 : 0;
  Words sums{};
  const auto add = [&](Words words) {
    words ^= flip;
    sums += MultiplyPairs((words & 0xFF00FF) + (words >> 8 & 0xFF00FF), Words{} + 0x10001);
  };
  for (Index row = 0; row < rows; ++row) {
    const uint8_t* const own = bytes.origin.as<uint8_t>() + row * bytes.stride;
    for (Index i = 0; i + kBytes <= columns; i += kBytes) add(Load<Words>(own + i));
    if (const int rest = columns % kBytes) add(Load<Words>(own + columns - rest, rest));
  }
  uint32_t sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += sums[i];
  return sum - uint8_t(flip) * rows * RoundUp(columns, kBytes);
}

// The compiler vectorises these two well enough.
inline void AddScaledBytes(uint32_t* __restrict sums, Pointer bytes, uint32_t factor, Index count) {
  const uint8_t flip = bytes.type == Type::kS8 ? 0x80 : 0;
  for (Index i = 0; i < count; ++i) sums[i] += factor * ((bytes.as<uint8_t>()[i] ^ flip) - flip);
}

inline void AddOffsets(uint32_t* __restrict sums, uint32_t offset, const uint32_t* offsets, Index count) {
  for (Index i = 0; i < count; ++i) sums[i] += offset + offsets[i];
}

}  // namespace
}  // namespace jax_xsmm
