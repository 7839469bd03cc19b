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
  for (Index row = 0; row < rows; ++row) {
    const From* const source = from.origin.as<From>() + row * from.stride;
    To* const target = to.origin.as<To>() + row * to.stride;
    ForEachVector(columns, [&](Index i, auto lanes) { StoreFloats(target + i, LoadFloats(source + i, lanes), lanes); });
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

// A row of float32 or bfloat16, which may be absent. To read or write it fetches the same place in a later row.
class FloatRow {
 public:
  FloatRow(Matrix matrix, Index row, Index ahead)
      : own_(matrix.Row(row)), to_later_(ahead * matrix.stride * SizeOf(own_.type)) {}

  explicit operator bool() const { return bool(own_); }
  Vec Get(Index i, auto lanes) const {
    return own_.type == Type::kF32 ? LoadFloats(At<float>(i), lanes) : LoadFloats(At<uint16_t>(i), lanes);
  }
  void Set(Index i, Vec x, auto lanes) const {
    if (own_) own_.type == Type::kF32 ? StoreFloats(At<float>(i), x, lanes) : StoreFloats(At<uint16_t>(i), x, lanes);
  }

 private:
  template <class Element>
  Element* At(Index i) const {
    Fetch(reinterpret_cast<char*>(own_.as<Element>() + i) + to_later_);
    return own_.as<Element>() + i;
  }

  const Pointer own_;
  const Index to_later_;
};

// Rows of a block lie too far apart for a core's own prefetcher. This many hold about 4 KiB.
constexpr Index RowsAhead(Index columns) { return 1024 / (columns + 1) + 1; }

template <class Function>
[[gnu::always_inline]] inline void EpilogueOfRows(const Function function, const Epilogue steps, Matrix sums,
                                                  Index rows, Index columns) {
  const Index ahead = RowsAhead(columns);
  for (Index row = 0; row < rows; ++row) {
    float *const own = sums.Row(row).as<float>(), *const product = steps.product.Row(row).as<float>(),
                 *const kept = steps.kept.Row(row).as<float>();
    const FloatRow residual(steps.residual, row, ahead), gate(steps.gate, row, ahead);
    ForEachVector(columns, [&](Index i, auto lanes) {
      Vec z = LoadFloats(own + i, lanes);
      if (steps.shift) z += LoadFloats(steps.shift + i, lanes);
      if (product) Store(product + i, z, lanes);
      const Vec bias = steps.bias ? LoadFloats(steps.bias + i, lanes) : Splat(-0.f);
      if (steps.scale || steps.bias) z = steps.scale ? Fma(z, LoadFloats(steps.scale + i, lanes), bias) : z + bias;
      if (residual) z += residual.Get(i, lanes);
      Vec y = function.Value(z);
      if (kept) Store(kept + i, Function::kTraits.keeps_input ? z : y, lanes);
      if (gate) y *= gate.Get(i, lanes);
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

// The columns' sums are taken in float32 over so many rows, and then added up in float64.
constexpr Index kSummedRows = 16, kSummedColumns = 1024;

template <class Function>
[[gnu::always_inline]] inline void GradientOfRows(const Function function, const Epilogue steps,
                                                  const EpilogueGradients to, Index rows, Index columns) {
  Vec dbias[kSummedColumns / kLanes], dscale[kSummedColumns / kLanes];
  for (Index i = 0; i < CeilDiv(columns, kLanes); ++i) dbias[i] = dscale[i] = Vec{};
  for (Index row = 0, most_ahead = RowsAhead(columns); row < rows; ++row) {
    const auto of = [&](Matrix matrix) { return FloatRow(matrix, row, row + most_ahead < rows ? most_ahead : 0); };
    const FloatRow dy = of(to.dy), all_kept = of(steps.kept), gate = of(steps.gate), product = of(steps.product);
    const FloatRow dsums = of(to.dsums), dgate = of(to.dgate), dresidual = of(to.dresidual);
    ForEachVector(columns, [&](Index i, auto lanes) {
      const Vec kept = all_kept ? all_kept.Get(i, lanes) : Vec{};
      Vec gradient = dy.Get(i, lanes);
      if (dgate) dgate.Set(i, gradient * (Function::kTraits.keeps_input ? function.Value(kept) : kept), lanes);
      if (gate) gradient *= gate.Get(i, lanes);
      gradient = function.Backward(gradient, kept);
      dresidual.Set(i, gradient, lanes);
      dbias[uint64_t(i) / kLanes] += gradient;
      if (to.dscale) dscale[uint64_t(i) / kLanes] = Fma(gradient, product.Get(i, lanes), dscale[uint64_t(i) / kLanes]);
      dsums.Set(i, steps.scale ? gradient * LoadFloats(steps.scale + i, lanes) : gradient, lanes);
    });
    if ((row + 1) % kSummedRows && row + 1 < rows) continue;
    ForEachVector(columns, [&](Index i, auto lanes) {
      if (to.dbias) Wide::Of(dbias[i / kLanes]).AddTo(to.dbias + i, lanes);
      if (to.dscale) Wide::Of(dscale[i / kLanes]).AddTo(to.dscale + i, lanes);
      dbias[i / kLanes] = dscale[i / kLanes] = Vec{};
    });
  }
}

inline void EpilogueGradient(const Epilogue& all_steps, const EpilogueGradients& gradients, Index rows, Index width) {
  for (Index column = 0; column < width; column += kSummedColumns) {
    const Epilogue steps = all_steps.From(0, column);
    const EpilogueGradients to = gradients.From(0, column);
    const Index columns = Min(kSummedColumns, width - column);
    WithActivation(steps.activation, [&]<class Function>(Function function) __attribute__((noinline, flatten)) {
      if (kIsCheap<Function> && steps.IsPlain() && !to.dresidual) {
        return GradientOfRows(function, {.kept = steps.kept}, {.dy = to.dy, .dsums = to.dsums, .dbias = to.dbias}, rows,
                              columns);
      }
      GradientOfRows(function, steps, to, rows, columns);
    });
  }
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

// The compiler vectorises this well enough.
inline void AddScaledBytes(uint32_t* __restrict sums, Pointer bytes, uint32_t factor, Index count) {
  const uint8_t flip = bytes.type == Type::kS8 ? 0x80 : 0;
  for (Index i = 0; i < count; ++i) sums[i] += factor * ((bytes.as<uint8_t>()[i] ^ flip) - flip);
}

inline void AddOffsets(Matrix sums, const uint32_t* of_rows, const uint32_t* of_columns, Index rows, Index columns) {
  for (Index row = 0; row < rows; ++row) {
    uint32_t* const own = sums.origin.as<uint32_t>() + row * sums.stride;
    const uint32_t offset = of_rows[row];
    ForEachVector(columns, [&](Index i, auto lanes) {
      Store(own + i, Load<Words>(own + i, lanes) + Load<Words>(of_columns + i, lanes) + offset, lanes);
    });
  }
}

}  // namespace
}  // namespace jax_xsmm
