"""What the backend warns about, and whom it tells."""
