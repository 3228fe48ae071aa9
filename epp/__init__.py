"""An endpoint picker for LLM serving. Only `epp.api` is public; all else is internal."""
