"""What each thread does for itself: shuffles, printing, random numbers and foreign code."""
