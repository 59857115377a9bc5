"""What `torch_mlc.explain` gathers, and the page that shows it."""
