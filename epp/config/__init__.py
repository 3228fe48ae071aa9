"""Internal: the EndpointPickerConfig file, from text to a validated model."""
