"""C kernels for x86 processors under Linux. Each has an equivalent in plain torch, which is used everywhere else."""
