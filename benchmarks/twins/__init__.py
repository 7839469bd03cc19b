"""The programs in PyTorch, as fast as its users can write them. Nothing here may import JAX.

A twin is a loss, of `Layers` that hold the program's weights and of the program's other arrays.
"""
