"""Which optimizer reaches a lower loss in a given number of steps, when each is tuned alike."""
