// What a recurrent cell's kernels are given, and how a cell describes itself to the time loops and to Python.
#pragma once

#include "kernels/product.h"

namespace jax_xsmm {

// The cell kernels work on a range of one row's hidden units; every pointer is to the first unit of that range.
struct CellStep {
  Index units, hidden;
  Activation activation;
  const float *a, *b;  // x @ kernel and h @ recurrent_kernel, with gates `gate_stride` apart.
  Index gate_stride;
  const float *bias, *recurrent_bias;  // Gates are `hidden` apart, here and in the record.
  const float* h;
  float *next_h, *c;
  float* record;  // What the backward pass needs, or null.
  Pointer h_output, c_output;
};

struct CellGradient {
  Index units, hidden;
  Activation activation;
  const float* record;
  Pointer dh_output, dc_output;
  float *dh, *dc;          // Of the new state on entry, and of the old one, bar the recurrent product's part, on exit.
  float *da, *db;          // db is written only where it differs from da.
  const float* d_gated_h;  // With the reset before the product: the gradient of r * h, and r * h itself.
  float* gated_h;
};

// A phase multiplies a state by some gates' recurrent weights, and then runs `step`. The first phase multiplies h, and
// a second one what the first has made of it. On the way back the phases come in reverse, and `gradient` comes first.
struct Phase {
  Index first_gate, gates;
  void (*step)(const CellStep&);
  void (*gradient)(const CellGradient&);
  Start start;  // Of the product on the way back: kResume where `gradient` leaves a part of the old state's.
};

struct Cell {
  const char* name;
  Index gates;
  Index slots;  // Vectors that a step records for the backward pass.
  List<Phase> phases;
  bool has_c = false, has_recurrent_bias = false;
  bool writes_db = false;  // Whether the gradient of the recurrent product differs from that of the input's.
  Index forget_gate = -1;  // The gate that takes a forget bias, if any does.
};

}  // namespace jax_xsmm
