"""What `epp check` does: reads configs and manifests, and tries each picker's start offline."""
