"""What lies between PyTorch and the C++ engine: the step, state, shards and the norm."""
