"""The wire: `inference.proto` and the code that `make protos` generates from it."""
