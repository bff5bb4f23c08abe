"""Evidence for users: `verify` measures, `explain` reads the graph, and `fingerprint` says when bits should agree."""
