"""The file that holds a compiled model. Nothing here needs the compiler or the model's source."""
