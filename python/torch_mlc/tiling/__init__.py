"""How `mlc-tile` turns a fused kernel into the program of one block."""
