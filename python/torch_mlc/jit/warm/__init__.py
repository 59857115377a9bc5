"""A start from the cache, with neither AOTAutograd nor the importer."""
