"""Layer, RMS and group normalisation, in which each example is normalised alone."""
