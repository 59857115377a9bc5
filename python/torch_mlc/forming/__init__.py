"""The insides of the passes that find matrix products and attention."""
