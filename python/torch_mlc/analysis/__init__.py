"""Read-only questions about the IR: shapes, index maps, memory, and what may fuse."""
