"""Prefect tasks over vlmcore, and the processes and services around them. Private."""
