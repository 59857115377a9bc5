"""exp, log and their kin for a CPU, as arithmetic on vectors."""
