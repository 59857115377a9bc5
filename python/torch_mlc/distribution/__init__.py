"""From the program of a block to that of one thread, for GPUs and CPUs alike."""
