"""Everything that leans on the private parts of Inductor and the dispatcher, and on their versions."""
