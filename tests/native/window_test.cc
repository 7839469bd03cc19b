#include <algorithm>
#include <cmath>
#include <span>

#include "epilogue_oracle.h"
#include "layers/conv/chain.h"
#include "layers/pool/pool.h"

namespace jax_xsmm {
namespace {

constexpr double kTolerance = 3e-5;
constexpr double kRoundedTolerance = 1e-2;  // A computed value that is near a tie may round to either bfloat16.

struct Link {
  Index input, place, output;
};

// In the order of the outputs, and then of their places.
std::vector<Link> Links(const Geometry& geometry) {
  std::vector<Link> links;
  for (Index output = 0; output < geometry.outputs(); ++output) {
    for (Index place = 0; place < geometry.places(); ++place) {
      Index outputs = output, places = place, input = 0, size = 1;
      bool inside = true;
      for (int i = kAxes - 1; i >= 0; --i) {
        const Axis& axis = geometry.axes[i];
        const Index at = outputs % axis.output * axis.stride + places % axis.window * axis.dilation - axis.padding;
        inside &= at >= 0 && at % axis.input_dilation == 0 && at / axis.input_dilation < axis.input;
        input += at / axis.input_dilation * size;
        outputs /= axis.output, places /= axis.window, size *= axis.input;
      }
      if (inside) links.push_back({outputs * size + input, place, output});
    }
  }
  return links;
}

// Any sizes are valid, since what lies outside the input is padding.
Geometry AnyGeometry(Random& random, bool dilates) {
  Geometry geometry{random.Pick({0, 1, 1, 2, 2, 3, 4, 9, 23}), {}};
  for (int i = random.Pick({0, 1, 1, 2}); i < kAxes; ++i) {
    Axis& axis = geometry.axes[i];
    axis.input = random.Below(3 + 7 * i) + !random.OneIn(20), axis.window = random.Pick({1, 2, 3, 3, 4});
    axis.stride = random.Pick({1, 1, 2, 3}), axis.padding = random.Below(4) - 1;
    if (dilates) axis.dilation = random.Pick({1, 1, 2}), axis.input_dilation = random.Pick({1, 1, 2, 3});
    axis.output = axis.input * axis.input_dilation / axis.stride + random.Below(2);
  }
  return geometry;
}

Conv AnyConv(Random& random, double work) {
  for (;;) {
    Conv conv{AnyGeometry(random, true),   random.Pick({1, 1, 1, 3}), random.Pick({1, 3, 4, 16, 17, 35}),
              random.Pick({1, 5, 16, 33}), random.FloatType(),        false};
    if (random.OneIn(4)) conv.groups = random.Pick({3, 16, 21}), conv.inputs = conv.outputs = 1;
    if (random.OneIn(8)) conv.geometry.axes[1] = conv.geometry.axes[2] = {5, 5}, conv.geometry.axes[0] = {};
    if (1.0 * conv.geometry.outputs() * conv.geometry.places() * conv.groups * conv.inputs * conv.outputs <= work) {
      return conv;
    }
  }
}

// Large enough for Winograd's algorithm to pay, with tiles that overhang.
Conv FastConv(Random& random) {
  Conv conv{{3 + random.Below(2), {}}, 1, 29 + random.Below(6), 29 + random.Below(6), Type::kF32, false};
  for (int i : {1, 2}) conv.geometry.axes[i] = {14 + random.Below(3), 15, 3, 1, 1, 1, random.Below(3)};
  return conv;
}

// One channel, and a wide window.
Conv FilterConv(Random& random) {
  Conv conv{AnyGeometry(random, true), 1, 1, 1, random.FloatType(), false};
  conv.geometry.batch = 1 + random.Below(2);
  Axis& axis = conv.geometry.axes[2];
  axis.window = random.Pick({6, 19, 70}), axis.dilation = 1, axis.padding = random.Below(axis.window + 9) - 2;
  axis.input = random.Pick({1, 100}) + random.Below(random.Pick({40, 600})),
  axis.output = axis.input * axis.input_dilation / axis.stride;
  for (Axis& outer : std::span(conv.geometry.axes, 2)) outer.output = std::min<Index>(outer.output, 2);
  return conv;
}

// Transposed, with few outputs.
Conv ScatteredConv(Random& random) {
  Conv conv{AnyGeometry(random, true), 1, random.Pick({8, 17}), random.Pick({1, 3, 20}), random.FloatType(), false};
  conv.geometry.batch = 1 + random.Below(2);
  Axis& width = conv.geometry.axes[2];
  width.dilation = 1, width.input_dilation = random.Pick({2, 3}), width.window = width.input_dilation + random.Below(4);
  if (conv.geometry.axes[1].input == 1) width.input += random.Below(150);
  for (Axis& axis : conv.geometry.axes)
    axis.stride = 1, axis.output = axis.input * axis.input_dilation + random.Below(3);
  return conv;
}

// Depthwise, with long lines, and sometimes a window that is summed in parts.
Conv DepthwiseConv(Random& random) {
  Conv conv{{1, {}}, random.Pick({2, 24, 37}), 1, 1, random.FloatType(), false};
  const Index window = random.Pick({2, 5, 7, 100}), stride = random.Pick({1, 2}), input = 1 + random.Below(120);
  conv.geometry.axes[1] = {2, 2, 3, 1, 1, 1, 1};
  conv.geometry.axes[2] = {input, input / stride + 1, window, stride, 1, 1, random.Below(window + 1)};
  if (window == 100) conv.geometry.axes[1] = {3, 1, 3}, conv.groups = 3;
  return conv;
}

// Groups that share a vector, fill it, leave some of its lanes empty, or are just too wide for it.
Conv GroupedConv(Random& random) {
  Conv conv =
      random.Coin() ? DepthwiseConv(random) : Conv{AnyGeometry(random, true), 0, 0, 0, random.FloatType(), false};
  conv.geometry.batch = std::min<Index>(conv.geometry.batch, 2);
  conv.inputs = conv.outputs = random.Pick({2, 3, 4, 5, 7, 8, 9, 16, 17});
  conv.groups = 2 + random.Below(40 / conv.inputs);
  return conv;
}

// Read in place, and large enough in one way to be cut: long lines, many lines or images, or slabs of the weights.
Conv InPlaceConv(Random& random, Type compute, int way) {
  Conv conv{{random.Pick({4, 9}), {}}, 1, 4, 13 + random.Below(8), compute, true};
  const Index sides[][2] = {{1, 700}, {30, 13}, {2, 2}, {1, 2}};
  for (int i : {1, 2}) conv.geometry.axes[i] = {sides[way][i - 1], sides[way][i - 1], 3, 1, 1, 1, 1};
  if (way == 2) conv.geometry.batch = 147;
  if (way == 3)
    conv.inputs = std::min<Index>(RoundUp(L2Bytes() / 2 / (9 * 128 * SizeOf(compute)), 2), 454), conv.outputs = 131;
  return conv;
}

// All three passes take one multiply-add for each term that lies inside the image, and none for the padding.
void CheckPaddingIsFree(const Scope& scope) {
  static Index multiply_adds;
  Backend backend = *scope.backends.front();
  DotKernel spies[] = {*backend.Find(DotKind::kF32), *backend.Find(DotKind::kF32ByColumns)};
  for (DotKernel& spy : spies) {
    spy.run = [](const Dot& dot) { multiply_adds += dot.rows * dot.columns * dot.words * dot.batch; };
    backend.Add(spy);
  }
  const Axis axis{7, 4, 3, 2, 1, 1, 1};
  std::vector<float> read(1 << 14), written(read.size());
  const Pointer in{read.data()}, out{written.data()};
  const Conv conv{{8, {{}, axis, axis}}, 1, 16, 16, Type::kF32, true, in, in};
  Team alone;
  multiply_adds = 0;
  ConvForward(backend, alone, conv, out);
  ConvBackward(backend, alone, conv, {in, {}, out, out, {}});
  Expect(multiply_adds == 3 * Index(Links(conv.geometry).size()) * conv.inputs * conv.outputs,
         "padding was multiplied");
}

// Runs of zero pixels, which Winograd's algorithm leaves to direct sums.
void BlankSomePixels(Random& random, Values& images, Index channels) {
  for (Index pixel = 0; pixel + 2 <= Index(images.size()) / channels; pixel += 2 + random.Below(200)) {
    if (random.Coin()) std::fill_n(images.begin() + pixel * channels, 2 * channels, 0);
  }
}

void CheckConv(const Scope& scope, Random& random, const Conv& layer, bool one_type) {
  const auto any_type = [&] { return one_type ? layer.compute : random.FloatType(); };
  const Geometry& geometry = layer.geometry;
  const Index inputs = layer.groups * layer.inputs, outputs = layer.groups * layer.outputs;
  const Index depth = geometry.places() * layer.inputs;
  Array x = random.Floats(geometry.inputs() * inputs, any_type());
  const Array kernel = random.Floats(depth * outputs, any_type(), 2 / std::sqrt(depth));
  BlankSomePixels(random, x.values, inputs);
  const Values seen_x = Rounded(x.values, layer.compute), seen_kernel = Rounded(kernel.values, layer.compute);
  const std::vector<Link> links = Links(geometry);
  const auto for_each_product = [&](auto body) {
    for (const Link& link : links) {
      for (Index c = 0; c < layer.inputs; ++c) {
        for (Index k = 0; k < outputs; ++k) {
          body(link.input * inputs + k / layer.outputs * layer.inputs + c,
               (link.place * layer.inputs + c) * outputs + k, link.output * outputs + k);
        }
      }
    }
  };

  Values sums(geometry.outputs() * outputs), dx(x.size()), dkernel(kernel.size());
  for_each_product([&](Index i, Index w, Index o) { sums[o] += seen_x[i] * seen_kernel[w]; });
  Array dy = random.Floats(sums.size(), any_type());
  BlankSomePixels(random, dy.values, outputs);
  const EpilogueCase epilogue(random, sums, outputs, dy);
  const Values dz = Rounded(epilogue.dsums, layer.compute);
  for_each_product(
      [&](Index i, Index w, Index o) { dx[i] += dz[o] * seen_kernel[w], dkernel[w] += dz[o] * seen_x[i]; });

  const double tolerance = layer.compute == Type::kF32 || epilogue.OnlyMasks() ? kTolerance : kRoundedTolerance;
  const Type y_type = any_type();
  ForEachRun(scope, [&](const Backend& backend, Team& team, Memory& memory) {
    Conv conv = layer;
    conv.x = memory.Input(x), conv.kernel = memory.Input(kernel), conv.epilogue = epilogue.Forward(memory);
    const Pointer y = memory.Output(sums.size(), y_type);
    ConvForward(backend, team, conv, y);
    ExpectClose("y", y, epilogue.y, kTolerance);
    epilogue.ExpectSaved(conv.epilogue, kTolerance);

    conv.epilogue = epilogue.Backward(memory);
    const ConvGradients gradients{
        memory.Input(dy), memory.OutputIf(conv.epilogue.ChangesGradient(), sums.size(), layer.compute),
        memory.Output(x.size(), x.type), memory.Output(kernel.size(), kernel.type), epilogue.Gradients(memory)};
    ConvBackward(backend, team, conv, gradients);
    ExpectClose("dx", gradients.dx, dx, tolerance);
    ExpectClose("dkernel", gradients.dkernel, dkernel, tolerance);
    epilogue.ExpectGradients(gradients.epilogue, kTolerance);
  });
}

void CheckChain(const Scope& scope, Random& random) {
  const bool x_in_planes = random.OneIn(3), y_in_planes = random.OneIn(3),
             is_large = scope.work >= 1e6 && random.OneIn(4);
  Geometry geometry{random.Pick({1, 2, 5}), {}};
  for (int i : {1, 2}) geometry.axes[i].output = is_large ? 50 + random.Below(9) : 1 + random.Below(20);
  if (is_large) geometry.batch = 1;
  Index channels = random.Pick({3, 17});
  Array x = random.Floats(geometry.outputs() * channels);
  Values image = x.values;
  if (x_in_planes) x.values = Transposed(image, geometry.outputs() / geometry.batch, channels);
  std::vector<Conv> layers;
  std::vector<Array> kernels, biases;
  for (Index index = random.Below(2), end = 2 + random.Below(2); index < end; ++index) {
    for (int i : {1, 2}) {
      Axis& axis = geometry.axes[i] = {geometry.axes[i].output, geometry.axes[i].output};
      if (index != 1) continue;
      axis.window = 1 + random.Below(5), axis.stride = random.Pick({1, 1, 2, 3}),
      axis.dilation = random.Pick({1, 1, 2});
      axis.padding = random.Below(7) - 1, axis.output = axis.input / axis.stride + 1 + random.Below(4);
    }
    const Index inputs = index == 1 ? 1 : channels, outputs = index == 1           ? channels
                                                              : is_large && !index ? 70
                                                                                   : random.Pick({5, 24});
    layers.push_back({geometry, channels / inputs, inputs, outputs * inputs / channels, Type::kF32, true});
    layers.back().epilogue.activation = random.AnyActivation(true);
    const Array &kernel = kernels.emplace_back(random.Floats(geometry.places() * inputs * outputs)),
                &bias = biases.emplace_back(random.Floats(outputs));
    Values sums(geometry.outputs() * outputs);
    for (const Link& link : Links(geometry)) {
      for (Index i = 0; i < inputs * outputs; ++i) {
        sums[link.output * outputs + i % outputs] +=
            image[link.input * channels + (index == 1 ? i : i / outputs)] * kernel[link.place * inputs * outputs + i];
      }
    }
    for (size_t i = 0; i < sums.size(); ++i)
      sums[i] = Activated(layers.back().epilogue.activation, sums[i] + bias[i % outputs]).value;
    image = sums, channels = outputs;
  }
  const Index pixels = geometry.outputs() / geometry.batch;
  const Values planes = Transposed(image, pixels, channels);
  ForEachRun(scope, [&](const Backend& backend, Team& team, Memory& memory) {
    std::vector<Conv> own = layers;
    for (size_t i = 0; i < own.size(); ++i)
      own[i].kernel = memory.Input(kernels[i]), own[i].epilogue.bias = memory.Input(biases[i]).as<float>();
    own[0].x = memory.Input(x);
    const Pointer y = memory.Output(image.size(), Type::kF32), turned = memory.Output(image.size(), Type::kF32);
    ChainForward(backend, team, {own, x_in_planes, y_in_planes}, y);
    ExpectClose("the chain's y", y, y_in_planes ? planes : image, kTolerance);
    TransposeImages(backend, team, y, turned, geometry.batch, y_in_planes ? channels : pixels,
                    y_in_planes ? pixels : channels);
    ExpectClose("its transposition", turned, y_in_planes ? image : planes, kTolerance);
  });
}

void CheckPools(const Scope& scope, Random& random) {
  Geometry geometry = AnyGeometry(random, false);
  if (random.OneIn(6)) geometry = {1 + random.Below(3), {{}, {}, {21, 1, 21}}};  // A global pool.
  const Index channels = random.Pick({1, 3, 16, 21});
  const Array x = random.Floats(geometry.inputs() * channels, random.FloatType());
  const Array dy = random.Floats(geometry.outputs() * channels, x.type);
  Values sums(dy.size()), spread(x.size()), routed(x.size());
  std::vector<Index> largest(dy.size(), -1);
  for (const Link& link : Links(geometry)) {
    for (Index c = 0; c < channels; ++c) {
      const Index i = link.input * channels + c, o = link.output * channels + c;
      sums[o] += x[i] / 4, spread[i] += dy[o] / 4;
      if (largest[o] < 0 || x[i] > x[largest[o]]) largest[o] = i;
    }
  }
  for (Index o = 0; o < dy.size(); ++o) {
    if (largest[o] >= 0) routed[largest[o]] += dy[o];
  }

  const Type place_type = random.Pick({Type::kU8, Type::kU16});
  ForEachRun(scope, [&](const Backend& backend, Team& team, Memory& memory) {
    const auto forward = [&] { return Pooling{geometry, channels, memory.Input(x), memory.Output(dy.size(), x.type)}; };
    const auto back = [&] {
      return Pooling{geometry.Adjoint(), channels, memory.Input(dy), memory.Output(x.size(), x.type)};
    };
    const Pooling sum = forward(), adjoint = back(), max = forward(), gradient = back();
    const Pointer places = memory.Output(dy.size(), place_type);
    SumPool(backend, team, sum, 0.25), SumPool(backend, team, adjoint, 0.25);
    MaxPool(backend, team, max, places), MaxPoolGradient(backend, team, gradient, places);
    ExpectClose("sums", sum.to, sums, kTolerance);
    ExpectClose("their gradient", adjoint.to, spread, kTolerance);
    ExpectClose("the gradient of maxima", gradient.to, routed, kTolerance);
    for (Index o = 0; o < dy.size(); ++o) {
      Expect(Read(max.to, o) == (largest[o] < 0 ? -INFINITY : x[largest[o]]), "a maximum is wrong");
    }
  });
}

}  // namespace

void TestWindows(const Scope& scope) {
  ForEachCase(scope, [&](Random& random) {
    const Conv conv = AnyConv(random, scope.work);
    CheckConv(scope, random, conv, random.Coin());
    CheckPools(scope, random);
  });
  Scope few = scope;
  few.cases = 1 + scope.cases / 50;
  ForEachCase(few, [&](Random& random) { CheckConv(few, random, FastConv(random), true); });
  few.cases = 1 + scope.cases / 8;
  ForEachCase(few, [&](Random& random) { CheckConv(few, random, FilterConv(random), random.Coin()); });
  ForEachCase(few, [&](Random& random) { CheckConv(few, random, ScatteredConv(random), random.Coin()); });
  ForEachCase(few, [&](Random& random) { CheckConv(few, random, DepthwiseConv(random), random.Coin()); });
  ForEachCase(few, [&](Random& random) { CheckConv(few, random, GroupedConv(random), random.Coin()); });
  ForEachCase(few, [&](Random& random) { CheckChain(few, random); });
  CheckPaddingIsFree(scope);
  Random random(0);
  const Axis padded{3, 3, 3, 1, 1, 1, 1};  // With enough images for the rows of AMX's tiles.
  CheckConv(scope, random, {{23, {{}, padded, padded}}, 1, 12, 18, Type::kBf16, true}, true);
  for (int way = 0; way < 4 && scope.work >= 1e6; ++way) {
    for (const Type type : {Type::kF32, Type::kBf16}) CheckConv(scope, random, InPlaceConv(random, type, way), true);
  }
}

}  // namespace jax_xsmm
