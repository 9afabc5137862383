"""Building, reading and repairing a cache of a teacher's targets."""
