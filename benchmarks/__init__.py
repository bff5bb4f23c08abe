"""Times the backend beside stock torch.compile on a GPU: `python -m benchmarks --help`."""
