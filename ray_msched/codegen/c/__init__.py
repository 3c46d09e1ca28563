"""Prints lowered nests as C with GNU vector extensions and OpenMP, which gcc and clang both take."""
