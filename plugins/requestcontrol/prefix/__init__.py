"""Which endpoint has which prompts cached."""
