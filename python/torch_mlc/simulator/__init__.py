"""Runs the `gpu` level on the CPU, and reports what a GPU would let pass in silence.

Many threads run in lockstep. A value is an array whose last axis is the threads, so a
`vector<8xf32>` has the shape (8, threads), or (8, 1) where all threads agree.
"""
