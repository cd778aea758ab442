"""A stateful property test of `Run`: drawn programs, hit by drawn sequences of interruptions."""
