#include "kernels/backend.h"

#include <utility>

namespace jax_xsmm {

// The build lists the files in isa/ that it compiles, each of which defines the constant of its name.
namespace isa {
extern const InstructionSet JAX_XSMM_INSTRUCTION_SETS;

static List<InstructionSet> All() {
  static const InstructionSet sets[] = {JAX_XSMM_INSTRUCTION_SETS};
  return sets;
}
}  // namespace isa

Backend::Backend(const InstructionSet& set) : VectorKernels(), set_(&set) {
  const Features features = set.needs | CpuFeatures();  // Tests emulate what the CPU lacks.
  for (const InstructionSet& part : isa::All()) {
    if (!Includes(set.needs, part.needs)) continue;
    if (part.vectors) VectorKernels::operator=(*part.vectors);
    if (part.upgrade.apply && Includes(CpuFeatures(), part.upgrade.needs)) part.upgrade.apply(*this);
    for (const DotKernel& kernel : part.dots) {
      if (Includes(features, kernel.needs)) Add(kernel);
    }
  }
}

bool Backend::IsAvailable() const { return Includes(CpuFeatures(), set_->needs); }

void Backend::Add(const DotKernel& kernel) {
  replaced_[int(kernel.kind)] = std::exchange(dots_[int(kernel.kind)], &kernel);
}

void Backend::Run(const DotKernel& kernel, const Dot& dot) const {
  const bool small = dot.rows < kernel.least_rows || dot.words < kernel.least_words;
  (small ? *replaced_[int(kernel.kind)] : kernel).run(dot);
}

const std::vector<Backend>& Backends() {
  // Never destroyed: XLA's threads may outlive static destructors.
  static const auto& backends = *new std::vector<Backend>(isa::All().begin(), isa::All().end());
  return backends;
}

const Backend& DefaultBackend() {
  const Backend* best = nullptr;
  for (const Backend& backend : Backends()) {
    if (Includes(CpuFeatures(), backend.set().needs | backend.set().pays_with)) best = &backend;
  }
  return *best;
}

}  // namespace jax_xsmm
