"""Translates PyTorch's traced graphs for the compiler, which is in C++."""
