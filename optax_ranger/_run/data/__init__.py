"""The data of a run: its sources, the position in them, and fingerprints of batches."""
