"""Point-to-point messages over a transport."""
