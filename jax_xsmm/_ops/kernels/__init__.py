"""Kernels stored in the layouts that the native code reads."""
