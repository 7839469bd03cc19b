// The passes of layer, RMS and group normalisation over rows.
#pragma once

#include "kernels/lanes.h"
#include "kernels/row.h"

namespace jax_xsmm {
namespace {

inline Vec OnlyLanes(Vec x, Whole) { return x; }
inline Vec OnlyLanes(Vec x, int lanes) {
  Ints lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  return lane < lanes ? x : Vec{};
}

// totals[kind][row] = factor * the sum of all that adder_of(row) adds to sums[kind]. A vector's worth of rows have
// their lanes added up together, which is what makes short rows fast.
template <int kKinds, class AdderOf>
[[gnu::always_inline]] inline void SumRows(const Rows& rows, float factor, float* const (&totals)[kKinds],
                                           const AdderOf& adder_of) {
  for (Index first = 0; first < rows.count; first += kLanes) {
    Words sums[kKinds][kLanes];
    for (int row = 0; row < kLanes; ++row) {
      Vec even[kKinds] = {}, odd[kKinds] = {};
      if (first + row < rows.count) {
        const auto add = adder_of(first + row);
        Index done = 0;
        for (; done + 2 * kLanes <= rows.width; done += 2 * kLanes) {
          add(even, done, Whole{}), add(odd, done + kLanes, Whole{});
        }
        if (done + kLanes <= rows.width) add(even, done, Whole{}), done += kLanes;
        if (done < rows.width) add(odd, done, int(rows.width - done));
      }
      for (int kind = 0; kind < kKinds; ++kind) sums[kind][row] = Words(even[kind] + odd[kind]);
    }
    for (int kind = 0; kind < kKinds; ++kind) {
      Transpose(sums[kind]);
      Vec total{};
      for (const Words lane : sums[kind]) total += Vec(lane);
      Store(totals[kind] + first, total * factor);
    }
  }
}

[[gnu::flatten]] void RowMoments(const Rows& arguments, bool centred, float* centre, float* offset, float* squares) {
  const Rows rows = arguments;  // A copy, which the stores cannot alias.
  const float factor = 1.0f / rows.width;
  if (!centred) {
    for (Index row = 0; row < rows.count; ++row) centre[row] = offset[row] = 0;
    return SumRows(rows, factor, {squares}, [&](Index row) {
      return [x = rows.x + row * rows.width, result = rows.result + row * rows.width](Vec* sums, Index i, auto lanes) {
        Fetch(result + i);
        sums[0] = Fma(LoadFloats(x + i, lanes), LoadFloats(x + i, lanes), sums[0]);
      };
    });
  }
  SumRows(rows, factor, {centre}, [&](Index row) {
    return [x = rows.x + row * rows.width](Vec* sums, Index i, auto lanes) { sums[0] += LoadFloats(x + i, lanes); };
  });
  SumRows(rows, factor, {offset, squares}, [&](Index row) {
    return [x = rows.x + row * rows.width, result = rows.result + row * rows.width, own = Splat(centre[row])](
               Vec* sums, Index i, auto lanes) {
      Fetch(result + i);
      const Vec near = OnlyLanes(LoadFloats(x + i, lanes) - own, lanes);
      sums[0] += near, sums[1] = Fma(near, near, sums[1]);
    };
  });
}

// The equations of one row.
template <bool kIsChannel>
struct Row {
  const Rows& rows;
  Index start, parameters;
  Vec centre, inverse, shift;

  Row(const Rows& rows, Index row)
      : rows(rows),
        start(row * rows.width),
        parameters(rows.groups == 1 ? 0 : (rows.group + row) % rows.groups * rows.group_stride),
        centre(Splat(rows.statistics[row].centre)),
        inverse(Splat(rows.statistics[row].inverse)),
        shift(-rows.statistics[row].offset * inverse) {}

  Vec Normalized(Index i, auto lanes) const {
    return Fma(LoadFloats(rows.x + start + i, lanes) - centre, inverse, shift);
  }
  Vec Parameter(const float* values, Index i, auto lanes) const {
    return kIsChannel ? Splat(values[parameters]) : LoadFloats(values + parameters + i, lanes);
  }
  Vec Scaled(Vec value, Index i, auto lanes) const {
    return rows.scale ? value * Parameter(rows.scale, i, lanes) : value;
  }

  // Partial stores can be slow, so a tail spills into the next row, if there is one.
  void Write(float* to, Index i, Vec value, auto lanes) const {
    start + i + kLanes <= rows.count* rows.width ? Store(to + start + i, value) : Store(to + start + i, value, lanes);
  }
  // Memory is kept busy in every pass: the last one over a block fetches the next block.
  void FetchNext(const float* array, Index i) const { Fetch(array + start + i + rows.count * rows.width); }
};

[[gnu::always_inline]] inline void ForEachRow(const Rows& rows, const auto& body) {
  for (Index index = 0; index < rows.count && rows.is_channel; ++index) body(Row<true>(rows, index), index);
  for (Index index = 0; index < rows.count && !rows.is_channel; ++index) body(Row<false>(rows, index), index);
}

[[gnu::flatten]] void NormalizeRows(const Rows& arguments, const float* residual, float* z) {
  const Rows rows = arguments;
  ForEachRow(rows, [&](const auto& row, Index) {
    ForEachVector(rows.width, [&](Index i, auto lanes) {
      row.FetchNext(rows.x, i);
      Vec value = row.Scaled(row.Normalized(i, lanes), i, lanes);
      if (rows.bias) value += row.Parameter(rows.bias, i, lanes);
      if (residual) value += LoadFloats(residual + row.start + i, lanes);
      row.Write(z, i, value, lanes);
    });
  });
}

[[gnu::flatten]] void RowGradientSums(const Rows& arguments, const float* dz, float* plain, float* weighted,
                                      float* dscale, float* dbias) {
  const Rows rows = arguments;
  SumRows(rows, 1, {plain, weighted}, [&](Index index) {
    return [=, row = Row<false>(rows, index)](Vec* sums, Index i, auto lanes) {
      Fetch(rows.result + row.start + i);
      const Vec own = LoadFloats(dz + row.start + i, lanes), normalized = OnlyLanes(row.Normalized(i, lanes), lanes);
      const Vec scaled = row.Scaled(own, i, lanes);
      sums[0] += scaled, sums[1] = Fma(scaled, normalized, sums[1]);
      const Index column = row.parameters + i;
      if (dscale) Store(dscale + column, Fma(own, normalized, Load<Vec>(dscale + column)));
      if (dbias) Store(dbias + column, own + Load<Vec>(dbias + column));
    };
  });
}

[[gnu::flatten]] void RowGradient(const Rows& arguments, const float* dz, const float* plain, const float* weighted,
                                  float* dx) {
  const Rows rows = arguments;
  ForEachRow(rows, [&](const auto& row, Index index) {
    const Vec mean = Splat(plain[index]), slope = Splat(-weighted[index]);
    ForEachVector(rows.width, [&](Index i, auto lanes) {
      row.FetchNext(rows.x, i), row.FetchNext(dz, i);
      const Vec scaled = row.Scaled(LoadFloats(dz + row.start + i, lanes), i, lanes);
      row.Write(dx, i, Fma(row.Normalized(i, lanes), slope, scaled - mean) * row.inverse, lanes);
    });
  });
}

}  // namespace
}  // namespace jax_xsmm
