"""Generating tokens: a prefill over the prompts, then one decode step for each further token."""
