"""Weight formats: how a matrix lies in memory, and the kernels that pack it, multiply by it and read it."""
