"""A differential fuzzer: random valid torch programs, compiled and compared with eager."""
