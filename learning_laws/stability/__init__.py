"""Whether a law's small motions die out, exactly or under an integrator."""
