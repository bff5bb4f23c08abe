"""The fast loop of a wrapped model's `generate`: packed steps over a paged cache, with the plain loop's bits."""
