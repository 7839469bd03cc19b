// What a recurrent cell's kernels are given, and how a cell describes itself to the time loops and to Python.
#pragma once

#include "kernels/product.h"

namespace jax_xsmm {

// The cell kernels work on a range of one row's hidden units; every pointer is to the first unit of that range.
struct CellStep {
  Index units, hidden;
  Activation activation;
  const float *a, *b;  // x @ kernel and h @ recurrent_kernel.
  Index a_gate_stride, b_gate_stride;
  const float *bias, *recurrent_bias, *peepholes;  // Gates are `hidden` apart, here and in the record.
  float attention;
  const float* h;
  float *next_h, *c;
  float* record;  // What derivatives need, or null. A tangent step reads it, and all its other vectors are tangents.
  Pointer h_output, c_output;
};

struct CellGradient {
  Index units, hidden;
  Activation activation;
  const float *record, *peepholes;
  float attention;
  Pointer dh_output, dc_output;
  float *dh, *dc;  // Of the new state on entry, and of the old one, bar the recurrent product's part, on exit.
  Pointer da, db;  // In the type that the products read. db is written only where it differs from da.
  float *da_sums, *db_sums;  // Both are added to these too, for the biases. The peepholes' terms follow da's gates.
  float* attention_terms;    // Their sum over the units is the attention's gradient.
  const float* d_gated_h;    // With the reset before the product: the gradient of r * h.
  float* gated_h;            // What a second product multiplies, if there is one: r * h, or h before its projection.
};

// A phase multiplies a state by some gates' recurrent weights, and then runs `step`. The first phase multiplies h, and
// a second one what the first has made of it. On the way back the phases come in reverse, and `gradient` comes first.
struct Phase {
  Index first_gate, gates;
  void (*step)(const CellStep&);
  void (*tangent)(const CellStep&);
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
  Index peepholes = 0;     // Gates that have them.
  bool attends = false;
};

}  // namespace jax_xsmm
