"""Turns prompts into scored episodes, and episodes into passes for the learners."""
