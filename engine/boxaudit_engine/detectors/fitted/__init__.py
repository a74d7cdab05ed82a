"""The default detector: small two-stage heads, fitted on frozen pretrained features."""
