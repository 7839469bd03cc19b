#include "layers/attention/attention.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "harness.h"

namespace jax_xsmm {
namespace {

// A value for each example, head, query and key, repeated along some of those.
struct Repeated {
  Table strides;
  Index size = 1;
  std::optional<Array> array;

  Repeated(Random& random, std::array<Index, 4> sizes, bool keeps_last = false) {
    Index* const own[] = {&strides.example, &strides.head, &strides.query, &strides.key};
    for (int axis = 3; axis >= 0; --axis) {
      const bool repeats = sizes[axis] == 1 || (!(axis == 3 && keeps_last) && random.OneIn(axis < 2 ? 2 : 4));
      if (!repeats) *own[axis] = size, size *= sizes[axis];
    }
  }

  Index At(Index example, Index head, Index query, Index key) const {
    return example * strides.example + head * strides.head + query * strides.query + key * strides.key;
  }
  Table With(Pointer data) const { return {data, strides.example, strides.head, strides.query, strides.key}; }
  Table In(Memory& memory) const { return With(memory.Input(array)); }
};

struct Layout {
  Heads strides;
  Index size;

  Layout(Random& random, Index examples, Index positions, Index heads, Index width)
      : strides{{}, positions * heads * width, heads * width, width}, size(examples * strides.example) {
    if (random.Coin()) strides.position = width, strides.head = positions * width;
  }

  Index At(Index example, Index position, Index head) const {
    return example * strides.example + position * strides.position + head * strides.head;
  }
  Heads With(Pointer data) const { return {data, strides.example, strides.position, strides.head}; }
};

// In runs that are long enough to shut whole panels.
Array Flags(Random& random, Index size) {
  Array flags{Type::kBool, Values(size)};
  const Index run = random.Pick({2, 20, 200});
  bool flag = random.Coin();
  for (double& one : flags.values) one = flag ^= random.OneIn(run);
  return flags;
}

void Check(const Scope& scope, Random& random) {
  const auto sizes = random.Sizes<4>(scope.work / 20);
  Index examples = 1 + random.Below(3), key_heads = 1 + random.Below(2), group = random.Pick({1, 1, 2, 3});
  Index queries = sizes[0], keys = sizes[1], depth = sizes[2], width = sizes[3];
  // Several blocks each way, which threads must share. Emulated instructions would take too long.
  if (random.OneIn(4) && scope.work >= 1e6) {
    examples = key_heads = 1, group = 1 + random.Below(2), depth = 1 + random.Below(5), width = 1 + random.Below(5);
    queries = random.Pick<Index>({1, 50, 130, Index(scope.work / 9000)}), keys = 200 + random.Below(500);
  }
  // On both sides of each limit of the method for short heads.
  if (random.OneIn(4)) {
    group = 1, queries = random.Pick({1, 7, 32, 33}), keys = random.Pick({1, 17, 64, 65});
    depth = random.Pick({1, 9, 64, 65}), width = random.Pick({1, 16, 64, 65});
  }
  if (random.OneIn(20)) group = random.Pick({0, 50}), queries = std::min<Index>(queries, 3);
  const Index heads = key_heads * group;
  const Type compute = random.FloatType();

  const Layout q(random, examples, queries, heads, depth), k(random, examples, keys, key_heads, depth);
  const Layout v(random, examples, keys, key_heads, width), out(random, examples, queries, heads, width);
  const auto operand = [&](const Layout& layout) {
    Array array = random.Floats(layout.size, random.FloatType());
    array.values = Rounded(array.values, compute);
    return array;
  };
  const Array query = operand(q), key = operand(k), value = operand(v), dy = operand(out);

  const std::array<Index, 4> pairs{examples, heads, queries, keys};
  Repeated bounds(random, {examples, heads, queries, 2}, true), mask(random, pairs), bias(random, pairs),
      keep(random, pairs);
  if (random.Coin()) {
    bounds.array = Array{Type::kS32, Values(bounds.size)};
    const Index left = random.Pick({3, 40, 1000}), right = random.Pick({-2, 0, 1, 30});
    for (Index i = 0; i < bounds.size; ++i) bounds.array->values[i] = i / 2 % queries + (i % 2 ? right : -left);
  }
  if (random.OneIn(3)) mask.array = Flags(random, mask.size);
  if (random.OneIn(4)) keep.array = Flags(random, keep.size);
  if (random.OneIn(3)) {
    bias.array = random.Floats(bias.size, random.FloatType());
    const Array open = Flags(random, random.Coin() * bias.size);
    for (Index i = 0; i < open.size(); ++i) bias.array->values[i] = open[i] ? (*bias.array)[i] : -0x1p40;
  }
  Scoring scoring{float(2 / std::sqrt(depth + 1.0)), random.Pick({-5.f, -0x1p60f, -FLT_MAX, -INFINITY}), 1,
                  Shutting(random.Below(3)), random.OneIn(4)};
  scoring.drops_shut |= std::isinf(scoring.fill);
  if (keep.array) scoring.gain = 1.25;

  Values y(out.size), dquery(q.size), dkey(k.size), dvalue(v.size), dbias(bias.size);
  Values shares(keys), factors(keys), dshares(keys);
  std::vector<bool> open(keys);
  for (Index row = 0; row < examples * heads * queries; ++row) {
    const Index e = row / queries / heads, n = row / queries % heads, t = row % queries;
    const Index own_query = q.At(e, t, n), own_y = out.At(e, t, n);
    double largest = -FLT_MAX, sum = 0, mean = 0;
    for (Index s = 0; s < keys; ++s) {
      const auto in = [&](const Repeated& table, Index column, double absent) {
        return table.array ? (*table.array)[table.At(e, n, t, column)] : absent;
      };
      open[s] = in(mask, s, 1) && in(bounds, 0, 0) <= s && s < in(bounds, 1, keys);
      factors[s] = in(keep, s, 1) && (open[s] || !scoring.drops_shut) ? scoring.gain : 0;
      double score = 0;
      for (Index i = 0; i < depth; ++i) score += query[own_query + i] * key[k.At(e, s, n / group) + i] * scoring.scale;
      if (!open[s]) score = float((scoring.shutting == Shutting::kAdds ? score : 0) + scoring.fill);
      if (open[s] || scoring.shutting != Shutting::kReplacesScore) score = float(score + in(bias, s, 0));
      largest = std::max(largest, shares[s] = score);
    }
    for (double& share : shares) sum += share = std::exp(share - largest);
    for (Index s = 0; s < keys; ++s) {
      shares[s] = sum ? shares[s] / sum : 0, dshares[s] = 0;
      for (Index i = 0, own = v.At(e, s, n / group); i < width; ++i) {
        y[own_y + i] += shares[s] * factors[s] * value[own + i];
        dvalue[own + i] += shares[s] * factors[s] * dy[own_y + i];
        dshares[s] += factors[s] * value[own + i] * dy[own_y + i];
      }
      mean += shares[s] * dshares[s];
    }
    for (Index s = 0; s < keys; ++s) {
      const double dscore = shares[s] * (dshares[s] - mean);
      if (open[s] || scoring.shutting != Shutting::kReplacesScore) dbias[bias.At(e, n, t, s)] += dscore;
      for (Index i = 0, own = k.At(e, s, n / group); i < depth && (open[s] || scoring.shutting == Shutting::kAdds);
           ++i) {
        dquery[own_query + i] += dscore * scoring.scale * key[own + i];
        dkey[own + i] += dscore * scoring.scale * query[own_query + i];
      }
    }
  }

  const double tolerance = compute == Type::kF32 ? 2e-5 : 2e-2;
  const bool saves = !random.OneIn(4);
  const Index wanted = random.Coin() ? 15 : random.Below(16);
  ForEachRun(scope, [&](const Backend& backend, Team& team, Memory& memory) {
    const Attention attention{examples,
                              queries,
                              keys,
                              heads,
                              key_heads,
                              depth,
                              width,
                              compute,
                              scoring,
                              q.With(memory.Input(query)),
                              k.With(memory.Input(key)),
                              v.With(memory.Input(value)),
                              bounds.In(memory),
                              mask.In(memory),
                              bias.In(memory),
                              keep.In(memory),
                              memory.OutputIf(saves, examples * heads * queries * 2).as<RowSoftmax>()};
    const Heads own_y = out.With(memory.Output(out.size, compute));
    const Heads unrounded = out.With(memory.OutputIf(saves && compute == Type::kBf16, out.size));
    AttentionForward(backend, team, attention, own_y, unrounded);
    ExpectClose("y", own_y.data, y, tolerance);
    if (!saves) return;
    const AttentionGradients gradients{
        unrounded ? unrounded : own_y,
        out.With(memory.Input(dy)),
        q.With(memory.OutputIf(wanted & 1, q.size, query.type)),
        k.With(memory.OutputIf(wanted & 2, k.size, key.type)),
        v.With(memory.OutputIf(wanted & 4, v.size, value.type)),
        bias.With(wanted & 8 && bias.array ? memory.Writable({Type::kF32, Values(bias.size)}) : Pointer{})};
    AttentionBackward(backend, team, attention, gradients);
    ExpectClose("dquery", gradients.dquery.data, dquery, tolerance);
    ExpectClose("dkey", gradients.dkey.data, dkey, tolerance);
    ExpectClose("dvalue", gradients.dvalue.data, dvalue, tolerance);
    // One that the keys share gets a sum that cancels, over many rows.
    ExpectClose("dbias", gradients.dbias.data, dbias,
                bias.strides.key ? tolerance : tolerance * std::sqrt(1 + queries * heads));
  });
}

}  // namespace

void TestAttention(const Scope& scope) {
  ForEachCase(scope, [&](Random& random) { Check(scope, random); });
}

}  // namespace jax_xsmm
