// A transposed convolution as its name has it: each input pixel times the whole kernel is one row of a product, whose
// parts are added to the outputs that they fall on. However few the output channels, the product is wide.
#include <algorithm>
#include <cstdlib>

#include "gemm/blocking.h"
#include "gemm/weights.h"
#include "layers/conv/methods.h"

namespace jax_xsmm {
namespace {

// A place of the window, if each axis is counted the way that the outputs of one input run.
Index InOutputOrder(const Geometry& geometry, Index place) {
  Index ordered = 0, unit = 1;
  for (int i = kAxes - 1; i >= 0; unit *= geometry.axes[i].window, --i) {
    const Axis& axis = geometry.axes[i];
    const Index own = place / unit % axis.window;
    ordered += unit * (axis.dilation > 0 ? axis.window - 1 - own : own);
  }
  return ordered;
}

// The first output that an input reaches, which may lie outside the image.
Index FirstOutput(const Axis& axis, Index input) {
  return input * axis.input_dilation + axis.padding - std::max<Index>(axis.dilation, 0) * (axis.window - 1);
}

// Some of one image's outputs: a range on the outermost axis that has any extent, and all of the others.
class Slab {
 public:
  Slab(const Geometry& geometry, int outer, Index first, Index end) : axes_(geometry.axes) {
    for (int i = 0; i < kAxes; ++i) first_[i] = i == outer ? first : 0, end_[i] = i == outer ? end : axes_[i].output;
    const Axis& axis = axes_[outer];
    const auto first_to_start_at = [&](Index output) {
      const Index distance = std::max<Index>(output - FirstOutput(axis, 0), 0);
      return std::min(CeilDiv(distance, axis.input_dilation), axis.input);
    };
    Index inputs = 1, outputs = 1;
    for (int i = outer + 1; i < kAxes; ++i) inputs *= axes_[i].input, outputs *= axes_[i].output;
    first_input = inputs * first_to_start_at(first - (axis.window - 1) * std::abs(axis.dilation));
    end_input = inputs * first_to_start_at(end);
    first_output = outputs * first, pixels = outputs * (end - first);
  }

  // Adds the products of some input pixels, which are neighbours in one line, to the slab's sums.
  void Add(const Backend& backend, Index pixel, Index count, Matrix products, Matrix sums) const {
    const Axis &depth = axes_[0], &height = axes_[1], &width = axes_[2];
    const Index line = pixel / width.input, channels = sums.stride;
    const Index front = FirstOutput(depth, line / height.input), top = FirstOutput(height, line % height.input);
    for (Index d = 0; d < depth.window; ++d) {
      for (Index h = 0; h < height.window; ++h) {
        const Index plane = front + d * std::abs(depth.dilation), row = top + h * std::abs(height.dilation);
        if (plane < first_[0] || plane >= end_[0] || row < first_[1] || row >= end_[1]) continue;
        const Index origin = (plane * height.output + row) * width.output - first_output;
        for (Index i = 0, whole; i < count; i += whole) {
          const Index left = FirstOutput(width, pixel % width.input + i);
          const Index begin = std::max(left, first_[2]), end = std::min(left + width.window, end_[2]);
          whole = end - begin == width.window ? std::min(count - i, (end_[2] - end) / width.input_dilation + 1) : 1;
          if (begin >= end) continue;
          backend.combine(BinaryOp::kAdd, sums.From(origin + begin, 0, width.input_dilation), 1,
                          products.From(i, ((d * height.window + h) * width.window + begin - left) * channels), 1,
                          whole, (end - begin) * channels);
        }
      }
    }
  }

  Index first_input, end_input, first_output, pixels;  // Within the image.

 private:
  const Axis* const axes_;
  Index first_[kAxes], end_[kAxes];
};

// The kernel as float32 [places in the outputs' order, outputs, inputs].
class TurnedKernel {
 public:
  TurnedKernel(const Backend& backend, Team& team, const Sweep& sweep)
      : stride_(RoundUp(sweep.inputs, kPanel)), buffer_(sweep.geometry.places() * sweep.outputs * stride_) {
    const Index places = sweep.geometry.places(), piece = CeilDiv(places, team.size());
    team.For(CeilDiv(places, piece), [&](Index task) {
      for (Index place = task * piece; place < std::min(places, (task + 1) * piece); ++place) {
        const Operand from = sweep.KernelAt(place, 0);
        const Pointer to = matrix().Row(InOutputOrder(sweep.geometry, place) * sweep.outputs);
        backend.pack({from.data, sweep.outputs, sweep.inputs, from.outer_stride, from.depth_stride, Format::kF32, false,
                      to.as<char>(), stride_ * kWordBytes});
      }
    });
  }

  Matrix matrix() const { return {buffer_.pointer(), stride_}; }

 private:
  const Index stride_;
  const Scratch buffer_;
};

void Convolve(const Backend& backend, Team& team, const Sweep& sweep, const ConvOutput& output) {
  const Geometry& geometry = sweep.geometry;
  const Index channels = sweep.outputs, columns = geometry.places() * channels, stride = PaddedStride(columns);
  const TurnedKernel kernel(backend, team, sweep);
  const Weights weights(backend, team, Operand::ByRows(kernel.matrix()), {sweep.inputs, columns},
                        Weights::FormatFor(backend, sweep.compute, kPanel));
  int outer = 0;
  while (outer < kAxes - 1 && geometry.axes[outer].input == 1 && geometry.axes[outer].output == 1) ++outer;
  const Axis& axis = geometry.axes[outer];
  const Index inputs = geometry.inputs() / geometry.batch, outputs = geometry.outputs() / geometry.batch;
  // The inputs at the border of two slabs are multiplied for both, so slabs are thin only if threads would be idle.
  const Index span = axis.window * std::abs(axis.dilation), plane = outputs / axis.output * channels;
  const Index in_cache = std::max(L2Bytes() / 2 / (plane * kWordBytes), kLeastSlabWindows * span);
  const Index shared = std::max(CeilDiv(axis.output, CeilDiv(team.size(), geometry.batch)), span);
  const Index height = EvenPiece(axis.output, std::min(in_cache, shared)), slabs = CeilDiv(axis.output, height);
  const Index most = std::clamp(L2Bytes() / 4 / (stride * kWordBytes), kLeastScatteredPixels, kMostPatches);
  team.Split(geometry.batch * slabs, [&](Index task, Team& share) {
    const Index image = task / slabs, first = task % slabs * height;
    const Slab slab(geometry, outer, first, std::min(axis.output, first + height));
    const Index pixel = image * outputs + slab.first_output, width = geometry.axes[2].input;
    const Scratch buffer((output.y.type != Type::kF32) * slab.pixels * channels), product_buffer(most * stride);
    const Matrix sums = buffer.pointer() ? Matrix{buffer.pointer(), channels} : output.At(pixel);
    const Matrix products{product_buffer.pointer(), stride};
    std::fill_n(sums.origin.as<float>(), slab.pixels * channels, 0);
    for (Index begin = slab.first_input, count; begin < slab.end_input; begin += count) {
      count = EvenPiece(slab.end_input - begin, most);
      const Matrix x{sweep.x + (image * inputs + begin) * sweep.inputs, sweep.inputs};
      Multiply(backend, share,
               {count, columns, sweep.inputs, 1, sweep.compute, Operand::ByRows(x), weights.From(0, 0), products});
      for (Index done = 0, run; done < count; done += run) {
        run = std::min(count - done, width - (begin + done) % width);
        slab.Add(backend, begin + done, run, products.From(done, 0), sums);
      }
    }
    output.Finish(backend, {sums, 0, 0, slab.pixels, channels}, pixel);
  });
}

// That of the strided convolution from dz to x, whose kernel is the turned one.
void KernelGradient(const Backend& backend, Team& team, const Sweep& sweep, Pointer dz, Pointer dkernel) {
  const Index inputs = sweep.inputs, outputs = sweep.outputs, size = inputs * outputs;
  Sweep strided = sweep.Adjoint(dz);
  strided.place_stride = size, strided.input_stride = inputs, strided.output_stride = 1;
  for (Axis& axis : strided.geometry.axes) {
    if (axis.dilation < 0) axis.dilation = -axis.dilation, axis.padding += (axis.window - 1) * axis.dilation;
  }
  const Scratch turned(sweep.geometry.places() * size), own(size);
  kByPhases.kernel_gradient(backend, team, strided, sweep.x, turned.pointer());
  for (Index place = 0; place < sweep.geometry.places(); ++place) {
    Matrix from{turned.pointer() + InOutputOrder(sweep.geometry, place) * size, inputs};
    if (outputs > 1) backend.transpose(from, {own.pointer(), outputs}, outputs, inputs), from.origin = own.pointer();
    backend.convert(from, {dkernel + place * size}, 1, size);
  }
}

}  // namespace

bool ScatteringPays(const Sweep& sweep) {
  const Geometry& geometry = sweep.geometry;
  const Axis& width = geometry.axes[2];
  if (sweep.groups != 1 || geometry.inputs() == 0 || geometry.outputs() == 0 || sweep.inputs == 0) return false;
  if (std::ranges::any_of(geometry.axes, [](const Axis& axis) { return axis.stride > 1; })) return false;
  if (std::abs(width.dilation) != 1 || width.input_dilation == 1 || width.window < width.input_dilation) return false;
  // Where phases cannot read the image in place, each gathers it, which few outputs do not pay for.
  const bool is_gathered =
      geometry.batch < kLeastTileShare * kUsualTileRows && width.input < kLeastLineTiles * kUsualTileRows;
  return sweep.inputs >= kLeastScatteredInputs &&
         (sweep.outputs < kPanel || (is_gathered && sweep.outputs <= 2 * kPanel));
}

constinit const Method kScattered = {Convolve, KernelGradient};

}  // namespace jax_xsmm
