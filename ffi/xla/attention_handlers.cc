#include <cstring>

#include "layers/attention/attention.h"
#include "xla/handlers.h"

namespace jax_xsmm {
namespace {

constexpr double kWorkPerScore = 32;  // Multiply-adds that take as long as the softmax of one.
constexpr double kWorkPerKey = 16;    // The same for reading an element of a key or a value.

// The bits of the attribute "heads_first". A gradient lies as its operand does, and y as the value.
enum Layout { kQuery = 1, kKey = 2, kValue = 4, kDy = 8, kLayouts = 16 };

// [examples, positions, heads, size], or with the heads first.
struct HeadsBuffer {
  Array array;
  Heads strides;

  Heads operator[](Index group) const { return {array[group], strides.example, strides.position, strides.head}; }
};

// [examples, heads, queries, keys], where any size may be 1.
struct TableBuffer {
  Array array;
  Table strides;
  Size sizes[4];

  Table operator[](Index group) const {
    return {array[group], strides.example, strides.head, strides.query, strides.key};
  }
};

// The buffers and attributes that the two passes have in common.
struct AttentionCall {
  AttentionCall(Call& call, bool is_forward)
      : call(call),
        heads_first(call.Code("heads_first", kLayouts)),
        query(HeadsOf("query", false, kQuery, queries, heads, depth)),
        key(HeadsOf("key", false, kKey, keys, key_heads, depth)),
        value(HeadsOf("value", false, kValue, keys, key_heads, width)),
        y(HeadsOf("y", is_forward, kValue, queries, heads, width)),
        bounds(TableOf("bounds", {Type::kS32}, 2)),
        mask(TableOf("mask", {Type::kBool}, keys)),
        bias(TableOf("bias", kFloats, keys)),
        keep(TableOf("keep", {Type::kBool}, keys)),
        compute(ComputeType(call)),
        scoring{call.Float("scale"), call.Float("fill"), call.Float("gain"), Shutting(call.Code("shutting", 3)),
                bool(call.Code("drops_shut", 2))} {
    const Size fields(sizeof(RowSoftmax) / sizeof(float));
    softmax = is_forward ? call.Result("softmax", kFloat32, {examples, heads, queries, fields}, kOptional)
                         : call.Operand("softmax", kFloat32, {examples, heads, queries, fields});
    Call::Require(key_heads ? heads % key_heads == 0 : heads == 0, "key", "must have heads that divide the query's");
    Call::Require(keys <= INT32_MAX, "key", "is too long");
    Call::Require(!bounds.array || bounds.sizes[3] == 2, "bounds", "must hold pairs");
    Call::Require(scoring.gain == 1 || keep.array || scoring.drops_shut, "gain", "must be 1 if nothing is dropped");
  }

  HeadsBuffer HeadsOf(std::string_view name, bool is_result, Layout layout, const Size& positions, const Size& count,
                      const Size& size, bool required = true) {
    const bool is_first = heads_first & layout;
    const Size &outer = is_first ? count : positions, &inner = is_first ? positions : count;
    const Array array = is_result ? call.Result(name, kFloats, {examples, outer, inner, size}, required)
                                  : call.Operand(name, kFloats, {examples, outer, inner, size}, required);
    return {array,
            {{}, outer * inner * size, is_first ? Index(size) : inner * size, is_first ? inner * size : Index(size)}};
  }

  TableBuffer TableOf(std::string_view name, Types types, Index columns) {
    TableBuffer table;
    const auto& sizes = table.sizes;
    table.array = call.Operand(name, types, {sizes[0], sizes[1], sizes[2], sizes[3]}, kOptional);
    const Index full[] = {examples, heads, queries, columns};
    Index strides[4], stride = 1;
    for (int axis = 3; axis >= 0; stride *= sizes[axis--]) {
      Call::Require(!table.array || sizes[axis] == 1 || sizes[axis] == full[axis], name, "does not broadcast");
      strides[axis] = sizes[axis] == 1 ? 0 : stride;
    }
    table.strides = {{}, strides[0], strides[1], strides[2], strides[3]};
    return table;
  }

  void Run(double passes, FunctionRef<void(const Attention&, Index, Team&)> body) {
    const double per_key =
        double(heads) * queries * (depth + width + kWorkPerScore) + kWorkPerKey * key_heads * (depth + width);
    call.ForEachGroup(passes * examples * keys * per_key, [&](Index group, const Backend&, Team& team) {
      body({examples, queries, keys, heads, key_heads, depth, width, compute, scoring, query[group], key[group],
            value[group], bounds[group], mask[group], bias[group], keep[group], softmax[group].as<RowSoftmax>()},
           group, team);
    });
  }

  Call& call;
  const Index heads_first;
  const Size examples, queries, keys, heads, key_heads, depth, width;
  const HeadsBuffer query, key, value, y;
  const TableBuffer bounds, mask, bias, keep;
  const Type compute;
  const Scoring scoring;
  Array softmax;
};

}  // namespace

void HandleAttentionForward(Call& call) {
  AttentionCall pass(call, true);
  const HeadsBuffer unrounded =
      pass.HeadsOf("unrounded", true, kValue, pass.queries, pass.heads, pass.width, kOptional);
  pass.Run(1, [&](const Attention& attention, Index group, Team& team) {
    AttentionForward(call.backend(), team, attention, pass.y[group], unrounded[group]);
  });
}

void HandleAttentionBackward(Call& call) {
  AttentionCall pass(call, false);
  const HeadsBuffer dy = pass.HeadsOf("dy", false, kDy, pass.queries, pass.heads, pass.width);
  const HeadsBuffer dquery = pass.HeadsOf("dquery", true, kQuery, pass.queries, pass.heads, pass.depth, kOptional);
  const HeadsBuffer dkey = pass.HeadsOf("dkey", true, kKey, pass.keys, pass.key_heads, pass.depth, kOptional);
  const HeadsBuffer dvalue = pass.HeadsOf("dvalue", true, kValue, pass.keys, pass.key_heads, pass.width, kOptional);
  TableBuffer dbias = pass.bias;
  const auto& sizes = dbias.sizes;
  dbias.array = call.Result("dbias", kFloat32, {sizes[0], sizes[1], sizes[2], sizes[3]}, kOptional);
  Call::Require(!dbias.array || pass.bias.array, "dbias", "needs a bias");
  pass.Run(2.5, [&](const Attention& attention, Index group, Team& team) {
    if (dbias.array) std::memset(dbias.array[group].data, 0, dbias.array.size() * sizeof(float));
    AttentionBackward(call.backend(), team, attention,
                      {pass.y[group], dy[group], dquery[group], dkey[group], dvalue[group], dbias[group]});
  });
}

}  // namespace jax_xsmm
