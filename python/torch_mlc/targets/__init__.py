"""Hardware descriptions, and the way from LLVM IR to a binary for each."""
