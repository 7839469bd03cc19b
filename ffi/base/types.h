// Element types and typed pointers.
//
// Kernels include this file with wide instruction sets switched on, so every function in it is forced inline: a copy
// left out of line could be the one that the linker keeps for everybody.
#pragma once

#include <cstdint>

namespace jax_xsmm {

using Index = int64_t;

constexpr Index kLineBytes = 64;  // Of a cache.

enum class Type { kF32, kBf16, kS32, kU32, kU16, kS8, kU8, kBool };

// The values are the codes in exported programs, here and in Activation.
enum class BinaryOp { kAdd, kMultiply, kMax, kMin };

// kernels/activation.h has all the functions, in the order of their codes, and says what each makes of the constants.
struct Activation {
  enum Code : int { kNone, kRelu, kBounded = 7, kClip };
  struct Constants {
    float offset = 0, low = -__builtin_inff(), high = __builtin_inff(), factor = 1, slope_at_low = 0, slope_at_high = 0;
  };

  [[gnu::always_inline]] constexpr Activation(Code code = kNone) : code(code) {
    if (code == kRelu) constants.low = 0;
  }
  [[gnu::always_inline]] constexpr operator Code() const { return code; }

  // Whether its value is the input, held between the two bounds.
  [[gnu::always_inline]] bool OnlyClamps() const {
    return code <= kRelu || code == kBounded || (code == kClip && constants.offset == 0 && constants.factor == 1);
  }

  Code code;
  Constants constants;
};

[[gnu::always_inline]] constexpr Index SizeOf(Type type) {
  return type == Type::kBf16 || type == Type::kU16 ? 2 : type >= Type::kS8 ? 1 : 4;
}

[[gnu::always_inline]] constexpr Index CeilDiv(Index a, Index b) { return (a + b - 1) / b; }
[[gnu::always_inline]] constexpr Index RoundUp(Index a, Index multiple) { return CeilDiv(a, multiple) * multiple; }

// Constants that live as long as the program: a span that needs no code from the standard library.
template <class T>
struct List {
  const T* items = nullptr;
  Index size = 0;

  List() = default;
  template <Index kSize>
  [[gnu::always_inline]] constexpr List(const T (&array)[kSize]) : items(array), size(kSize) {}

  [[gnu::always_inline]] const T* begin() const { return items; }
  [[gnu::always_inline]] const T* end() const { return items + size; }
  [[gnu::always_inline]] const T& operator[](Index index) const { return items[index]; }
};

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
  [[gnu::always_inline]] Matrix From(Index row, Index column, Index step = 1) const {
    return {Row(row) + column, stride * step};
  }
};

enum class Cache { kSecond = 2, kFirst = 3 };

// Fetches memory that will be needed soon. GCC drops a call that only fetches, unless it is inlined.
template <Cache kInto = Cache::kSecond>
[[gnu::always_inline]] inline void Fetch(const void* first, Index bytes = 1) {
  for (Index done = 0; done < bytes; done += kLineBytes) {
    __builtin_prefetch(static_cast<const char*>(first) + done, 0, int(kInto));
  }
}

}  // namespace jax_xsmm
