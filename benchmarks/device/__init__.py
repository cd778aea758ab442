"""Everything that a real GPU or TPU can settle, in one command."""
