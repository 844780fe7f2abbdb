"""Layer, RMS, group and batch normalisation as a problem."""
