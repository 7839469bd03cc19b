#include <algorithm>

#include "xla/handlers.h"

namespace jax_xsmm {

// Each row of "seeds" is a key and a first counter. With "halves", a counter gives a word to each half of the row.
void HandleRandomBits(Call& call) {
  constexpr double kWorkPerWord = 80;  // Multiply-adds that take as long.
  constexpr Index kPiece = 4096;
  const Size rows, words, three(3);
  const Array seeds = call.Operand("seeds", {Type::kU32}, {rows, three});
  const Array bits = call.Result("bits", {Type::kU32}, {rows, words});
  const bool halves = call.Code("halves", 2);
  Call::Require(!halves || words % 2 == 0, "bits", "must have two halves");
  const Index counters = halves ? words / 2 : words, pieces = CeilDiv(counters, kPiece);
  call.ForEachGroup(kWorkPerWord * rows * counters, [&](Index group, const Backend& backend, Team& team) {
    team.For(rows * pieces, [&](Index task) {
      const Index row = task / pieces, first = task % pieces * kPiece;
      const uint32_t* const seed = seeds[group].as<uint32_t>() + row * three;
      backend.draw_bits({seed, seed[2] + first, halves ? counters : 0, std::min(kPiece, counters - first),
                         bits[group].as<uint32_t>() + row * words + first});
    });
  });
}

}  // namespace jax_xsmm
