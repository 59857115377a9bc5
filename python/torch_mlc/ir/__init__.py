"""Building blocks for passes: the context, the pass base class, safe rewriting."""
