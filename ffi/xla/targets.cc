#include "xla/targets.h"

#include <algorithm>
#include <new>

#include "xla/ffi/api/ffi.h"
#include "xla/handlers.h"

namespace jax_xsmm {
namespace {

namespace ffi = xla::ffi;

template <class T>
T Attribute(const ffi::Dictionary& attributes, std::string_view name) {
  const auto value = attributes.get<T>(name);
  Call::Require(value.has_value(), name, "is missing from the attributes or has the wrong type");
  return *value;
}

Pointer PointerTo(const ffi::AnyBuffer& buffer) {
  constexpr std::pair<ffi::DataType, Type> kTypes[] = {
      {ffi::F32, Type::kF32}, {ffi::BF16, Type::kBf16}, {ffi::S32, Type::kS32}, {ffi::U32, Type::kU32},
      {ffi::U16, Type::kU16}, {ffi::S8, Type::kS8},     {ffi::U8, Type::kU8},   {ffi::PRED, Type::kBool}};
  static double nothing;  // An empty buffer has no address, but must not look absent.
  for (const auto& [theirs, ours] : kTypes) {
    if (buffer.element_type() == theirs) return {buffer.untyped_data() ? buffer.untyped_data() : &nothing, ours};
  }
  return {};
}

template <class BufferAt>
std::vector<RawBuffer> Named(std::string_view names, size_t count, BufferAt buffer_at) {
  Call::Require(size_t(std::count(names.begin(), names.end(), ',')) + 1 == count, names, "does not name every buffer");
  std::vector<RawBuffer> buffers(count);
  for (size_t i = 0; i < count; ++i) {
    const ffi::AnyBuffer buffer = buffer_at(i);
    const std::string_view name = names.substr(0, names.find(','));
    buffers[i] = {name, PointerTo(buffer), {buffer.dimensions().begin(), buffer.dimensions().size()}};
    names.remove_prefix(std::min(name.size() + 1, names.size()));
  }
  return buffers;
}

class XlaCall : public Call {
 public:
  XlaCall(const ffi::RemainingArgs& operands, const ffi::RemainingRets& results, const ffi::Dictionary& attributes,
          Team& team)
      : Call(Named(Attribute<std::string_view>(attributes, "operands"), operands.size(),
                   [&](size_t i) { return operands.get<ffi::AnyBuffer>(i).value(); }),
             Named(Attribute<std::string_view>(attributes, "results"), results.size(),
                   [&](size_t i) { return *results.get<ffi::AnyBuffer>(i).value(); }),
             Attribute<int64_t>(attributes, "groups"), *CurrentSettings().backend, team),
        attributes_(attributes) {}

  int64_t Integer(std::string_view name) const override { return Attribute<int64_t>(attributes_, name); }
  float Float(std::string_view name) const override { return Attribute<float>(attributes_, name); }
  std::span<const int64_t> Integers(std::string_view name) const override { return Numbers<int64_t>(name); }
  std::span<const float> Floats(std::string_view name) const override { return Numbers<float>(name); }

 private:
  template <class T>
  std::span<const T> Numbers(std::string_view name) const {
    const auto values = Attribute<ffi::Span<const T>>(attributes_, name);
    return {values.begin(), values.size()};
  }

  const ffi::Dictionary& attributes_;
};

using Handler = void (*)(Call&);

ffi::Error Run(Handler handler, ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
               ffi::Dictionary attributes) try {
  const int planned = CurrentSettings().planned_threads;
  const auto schedule = [&](std::function<void()> helper) {
    if (!planned) pool.Schedule(std::move(helper));
  };
  Team team(schedule, planned ? planned : std::clamp<int64_t>(pool.num_threads(), 1, CurrentSettings().threads));
  XlaCall call(operands, results, attributes, team);
  handler(call);
  LastCall().backend.store(&call.backend(), std::memory_order_relaxed);
  LastCall().threads.store(team.size(), std::memory_order_relaxed);
  return ffi::Error::Success();
} catch (const std::invalid_argument& error) {
  return ffi::Error::InvalidArgument(std::string("jax_xsmm: ") + error.what());
} catch (const std::exception&) {  // Whatever else is thrown comes from an allocation.
  return {ffi::ErrorCode::kResourceExhausted, "jax_xsmm: out of memory"};
}

template <Handler kHandler>
XLA_FFI_Error* Target(XLA_FFI_CallFrame* frame) {
  static const auto* const bound = ffi::Ffi::Bind()
                                       .Ctx<ffi::ThreadPool>()
                                       .RemainingArgs()
                                       .RemainingRets()
                                       .Attrs()
                                       .To([](auto... parts) { return Run(kHandler, parts...); })
                                       .release();
  return bound->Call(frame);
}

template <Handler kHandler>
void* AddressOf() {
  return reinterpret_cast<void*>(Target<kHandler>);
}

}  // namespace

Settings& CurrentSettings() {
  static Settings settings;
  return settings;
}

Settings& LastCall() {
  alignas(64) static Settings settings;
  return settings;
}

std::vector<std::pair<const char*, void*>> Targets() {
  return {{"dense_forward", AddressOf<HandleDenseForward>()},
          {"dense_backward", AddressOf<HandleDenseBackward>()},
          {"brgemm", AddressOf<HandleBrgemm>()},
          {"batch_statistics", AddressOf<HandleBatchStatistics>()},
          {"batch_normalize", AddressOf<HandleBatchNormalize>()},
          {"batch_gradient_sums", AddressOf<HandleBatchGradientSums>()},
          {"batch_gradient", AddressOf<HandleBatchGradient>()},
          {"row_norm_forward", AddressOf<HandleRowNormForward>()},
          {"row_norm_backward", AddressOf<HandleRowNormBackward>()},
          {"attention_forward", AddressOf<HandleAttentionForward>()},
          {"attention_backward", AddressOf<HandleAttentionBackward>()},
          {"recurrent_forward", AddressOf<HandleRecurrentForward>()},
          {"recurrent_tangent", AddressOf<HandleRecurrentTangent>()},
          {"recurrent_backward", AddressOf<HandleRecurrentBackward>()},
          {"linear_scan_forward", AddressOf<HandleLinearScanForward>()},
          {"linear_scan_backward", AddressOf<HandleLinearScanBackward>()},
          {"selective_scan_forward", AddressOf<HandleSelectiveScanForward>()},
          {"selective_scan_backward", AddressOf<HandleSelectiveScanBackward>()},
          {"conv_forward", AddressOf<HandleConvForward>()},
          {"conv_backward", AddressOf<HandleConvBackward>()},
          {"conv_chain", AddressOf<HandleConvChain>()},
          {"transpose", AddressOf<HandleTranspose>()},
          {"max_pool", AddressOf<HandleMaxPool>()},
          {"max_pool_gradient", AddressOf<HandleMaxPoolGradient>()},
          {"sum_pool", AddressOf<HandleSumPool>()},
          {"random_bits", AddressOf<HandleRandomBits>()}};
}

}  // namespace jax_xsmm
