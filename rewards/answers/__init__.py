"""Whether a response's final answer equals the gold one."""
