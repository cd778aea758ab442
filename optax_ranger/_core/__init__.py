"""What every other part builds on: trees, dtypes, argument checks, masks and the schema."""
