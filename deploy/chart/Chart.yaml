apiVersion: v2
name: epp
description: An endpoint picker for LLM serving, beside its own Envoy or behind a gateway
version: 0.1.0
appVersion: 0.1.0
# Sidecar containers, which outlive the pod's main container, are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
