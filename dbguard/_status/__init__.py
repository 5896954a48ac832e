"""The status page, and the data and actions behind it."""
