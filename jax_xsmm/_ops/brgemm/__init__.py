"""Batch-reduce GEMM, for users' own fused layers."""
