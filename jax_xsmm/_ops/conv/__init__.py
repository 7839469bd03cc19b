"""The convolutional layer."""
