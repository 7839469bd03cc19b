// Element types and typed pointers.
//
// Kernels include this file with wide instruction sets switched on, so every function in it is forced inline: a copy
// left out of line could be the one that the linker keeps for everybody.
#pragma once

#include <cstdint>

namespace jax_xsmm {

using Index = int64_t;

enum class Type { kF32, kBf16, kS32, kU32, kU16, kS8, kU8, kBool };

// The values are the codes in exported programs.
enum class Activation { kNone, kRelu, kSigmoid, kTanh, kGelu, kSilu };
enum class BinaryOp { kAdd, kMultiply, kMax, kMin };
enum class Cell { kLstm, kGru, kGruResetBefore, kRnn };

[[gnu::always_inline]] constexpr Index SizeOf(Type type) {
  return type == Type::kBf16 || type == Type::kU16 ? 2 : type >= Type::kS8 ? 1 : 4;
}

[[gnu::always_inline]] constexpr Index CeilDiv(Index a, Index b) { return (a + b - 1) / b; }
[[gnu::always_inline]] constexpr Index RoundUp(Index a, Index multiple) { return CeilDiv(a, multiple) * multiple; }

// A pointer whose element type is known only at run time. Null stands for an array that is absent.
struct Pointer {
  void* data = nullptr;
  Type type = Type::kF32;

  [[gnu::always_inline]] explicit operator bool() const { return data != nullptr; }
  [[gnu::always_inline]] Pointer operator+(Index elements) const {
    return {data ? static_cast<char*>(data) + elements * SizeOf(type) : nullptr, type};
  }
  template <class T>
  [[gnu::always_inline]] T* as() const {
    return static_cast<T*>(data);
  }
};

// A row-major matrix whose size is given elsewhere.
struct Matrix {
  Pointer origin;
  Index stride = 0;

  [[gnu::always_inline]] explicit operator bool() const { return origin.data != nullptr; }
  [[gnu::always_inline]] Pointer Row(Index row) const { return origin + row * stride; }
  [[gnu::always_inline]] Matrix From(Index row, Index column) const { return {Row(row) + column, stride}; }
};

}  // namespace jax_xsmm
