"""Episodes of several turns: the environment's processes, the conversation as token ids, and tool calls."""
