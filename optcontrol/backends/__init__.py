"""The operations that methods are written against, and their three implementations."""
