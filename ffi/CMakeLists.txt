# The layers and their kernels. They need neither Python nor XLA, so the native tests link them too.
add_library(layers STATIC
  base/cores.cc base/cpu.cc base/scratch.cc base/team.cc
  kernels/backend.cc
  gemm/blocking.cc gemm/compressed_kernel.cc gemm/engine.cc gemm/epilogue.cc gemm/gemm.cc gemm/gradient_sums.cc
  gemm/loop_nest.cc gemm/weights.cc
  layers/attention/backward.cc layers/attention/blocks.cc layers/attention/forward.cc layers/attention/short_heads.cc
  layers/batch_norm/batch_norm.cc
  layers/brgemm/brgemm.cc
  layers/conv/chain.cc layers/conv/conv.cc layers/conv/depthwise.cc layers/conv/filter.cc layers/conv/guard.cc
  layers/conv/in_place.cc layers/conv/patches.cc layers/conv/phases.cc layers/conv/scatter.cc layers/conv/winograd.cc
  layers/dense/dense.cc layers/dense/members.cc
  layers/pool/pool.cc
  layers/recurrent/backward.cc layers/recurrent/forward.cc layers/recurrent/sequences.cc
  layers/row_norm/channels.cc layers/row_norm/channels_first.cc layers/row_norm/row_norm.cc layers/row_norm/rows.cc
  layers/scan/linear.cc layers/scan/selective.cc
  layers/windows/geometry.cc layers/windows/slide.cc)
target_compile_features(layers PUBLIC cxx_std_20)
target_include_directories(layers PUBLIC .)
# Kernels say where they fuse a multiply-add, so that a value recomputed in the backward pass has the same bits.
target_compile_options(layers PUBLIC -Wall -Wextra PRIVATE -ffp-contract=off)
set_source_files_properties(layers/row_norm/rows.cc PROPERTIES COMPILE_OPTIONS -fno-math-errno)  # Vectorises sqrt.
set_target_properties(layers PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)

# The narrowest comes first, since later ones replace its kernels.
function(add_instruction_set name)
  set(INSTRUCTION_SETS ${INSTRUCTION_SETS} ${name} PARENT_SCOPE)
  target_sources(layers PRIVATE kernels/isa/${name}.cc)
  set_source_files_properties(kernels/isa/${name}.cc PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mbmi2 -mpopcnt)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  add_instruction_set(avx2 ${AVX2})
  add_instruction_set(avx512 ${AVX512})
  add_instruction_set(avx512_vnni ${AVX512} -mavx512vnni)
  add_instruction_set(avx512_bf16 ${AVX512} -mavx512bf16)
  add_instruction_set(amx)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(NEON $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)  # It would move loads ahead until the sums spill.
  add_instruction_set(neon ${NEON})
  add_instruction_set(neon_dot ${NEON} -march=armv8.2-a+dotprod)
  add_instruction_set(neon_bf16 ${NEON} -march=armv8.2-a+bf16)
endif()
list(JOIN INSTRUCTION_SETS , NAMES)
set_source_files_properties(kernels/backend.cc PROPERTIES COMPILE_DEFINITIONS JAX_XSMM_INSTRUCTION_SETS=${NAMES})
