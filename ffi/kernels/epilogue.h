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
      __builtin_prefetch(halves.origin.as<uint16_t>() + row * halves.stride + ahead + i, 0, 2);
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

[[gnu::flatten]] inline void Activate(Activation activation, Matrix values, const float* bias, Matrix kept, Index rows,
                                      Index columns) {
  WithActivation(activation, [&](auto function) {
    for (Index row = 0; row < rows; ++row) {
      float *const own = values.Row(row).as<float>(), *const keep = kept.Row(row).as<float>();
      ForEachVector(columns, [&](Index i, auto lanes) {
        Vec z = LoadFloats(own + i, lanes);
        if (bias) z += LoadFloats(bias + i, lanes);
        const Vec y = function.Value(z);
        Store(own + i, y, lanes);
        if (keep) Store(keep + i, function.kTraits.keeps_input ? z : y, lanes);
      });
    }
  });
}

inline void Fetch(Matrix floats, Index row, Index column) {
  const Index bytes = (row * floats.stride + column) * (floats.origin.type == Type::kF32 ? 4 : 2);
  if (floats) __builtin_prefetch(floats.origin.as<char>() + bytes, 0, 2);
}

template <class Function>
[[gnu::always_inline]] inline void GradientOfRows(Matrix dy, Matrix kept, Matrix dz, double* sums, Index rows,
                                                  Index columns) {
  constexpr Index kRowsAtOnce = 4;
  // Rows are taken out of order, which a core's own prefetcher does not follow.
  const Index ahead = RoundUp(1024 / (columns + 1) + 1, kRowsAtOnce);
  for (Index first = 0; first < rows; first += kRowsAtOnce) {
    const Index end = Min(rows, first + kRowsAtOnce);
    ForEachVector(columns, [&](Index i, auto lanes) {
      Vec sum{};
      for (Index row = first; row < end; ++row) {
        if (i % kPanel == 0 && row + ahead < rows) {
          Fetch(dy, row + ahead, i), Fetch(kept, row + ahead, i), Fetch(dz, row + ahead, i);
        }
        Vec gradient = LoadFloats(dy.origin, row * dy.stride + i, lanes);
        if (kept) gradient = Function::Backward(gradient, LoadFloats(kept.origin, row * kept.stride + i, lanes));
        if (dz) StoreFloats(dz.origin, row * dz.stride + i, gradient, lanes);
        sum += gradient;
      }
      if (sums) Wide::Of(sum).AddTo(sums + i, lanes);
    });
  }
}

inline void ActivationGradient(Activation activation, Matrix dy, Matrix kept, Matrix dz, double* sums, Index rows,
                               Index columns) {
  WithActivation(activation, [&]<class Function>(Function) __attribute__((noinline, flatten)) {
    const Matrix a = dy, b = kept, c = dz;
    const auto all = [&](Type type) {
      return b && c && a.origin.type == type && b.origin.type == type && c.origin.type == type;
    };
    // These are so cheap that the branches on types would dominate. Each of the tests compiles a copy without them.
    if (__is_same(Function, Identity) && !b && !c && a.origin.type == Type::kF32) {
      return GradientOfRows<Function>(a, {}, {}, sums, rows, columns);
    }
    if (__is_same(Function, Relu) && all(Type::kF32)) return GradientOfRows<Function>(a, b, c, sums, rows, columns);
    if (__is_same(Function, Relu) && all(Type::kBf16)) return GradientOfRows<Function>(a, b, c, sums, rows, columns);
    GradientOfRows<Function>(a, b, c, sums, rows, columns);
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
