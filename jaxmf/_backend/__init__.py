"""Arrays, tuning constants, loops, random numbers and memory. It contains no physics."""
