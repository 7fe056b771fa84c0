"""What lies between PyTorch and the C++ engine. PyTorch's private names are used here."""
