"""The examples as one would write them without a custom kernel. Each is named as its example."""
