"""The public gRPC service: it turns text into tokens and back, and places requests on workers."""
