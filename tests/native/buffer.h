// Arrays as the oracles see them, and as the layers do: in memory where a stray access cannot go unnoticed.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "gemm/operand.h"

namespace jax_xsmm {

using Values = std::vector<double>;

// Values that the type holds exactly.
struct Array {
  Type type = Type::kF32;
  Values values;

  double operator[](Index index) const { return values[index]; }
  Index size() const { return values.size(); }
};

// To the nearest float32 or bfloat16.
double Rounded(double value, Type type);
Values Rounded(Values values, Type type);

double Read(Pointer array, Index index);

// The end of each buffer that touches a guard page. Beyond the other lie sentinels, and then a guard page too.
enum class Edge { kFront, kBack };

class Memory {
 public:
  // `gap` is the bytes between the back of a buffer and its guard page.
  Memory(Edge edge, Index gap) : edge_(edge), gap_(gap) {}
  ~Memory();
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  // Inputs are read-only.
  Pointer Input(const Array& array);
  Pointer Input(const std::optional<Array>& array) { return array ? Input(*array) : Pointer{}; }
  // A [depth, gates * units] kernel, as it is or in the panels that jx.pack makes.
  Operand Kernel(const Array& kernel, Index depth, Index units, Index gates, bool packed);

  // Every bit is set, so floats that stay unwritten are NaN.
  Pointer Output(Index count, Type type = Type::kF32);
  Pointer OutputIf(bool wanted, Index count, Type type = Type::kF32) {
    return wanted ? Output(count, type) : Pointer{};
  }
  Pointer Writable(const Array& array);

  void CheckSentinels() const;

 private:
  struct Mapping {
    char *begin, *end;  // Of the pages between the guards.
    char *data, *data_end;
  };

  const Edge edge_;
  const Index gap_;
  std::vector<Mapping> mappings_;
};

// No error may exceed `tolerance` times the largest value, or times 1, beyond that of rounding and saturating to the
// type of `actual`. An absent array passes.
void ExpectClose(const std::string& name, Pointer actual, const Values& expected, double tolerance);

}  // namespace jax_xsmm
