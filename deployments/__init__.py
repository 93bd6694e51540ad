"""What Prefect can start, and the servers that show it. Private."""
