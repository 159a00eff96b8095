"""Device timing beside the source, and the roofline."""
