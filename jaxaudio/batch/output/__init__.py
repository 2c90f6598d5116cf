"""What a batch job writes."""
