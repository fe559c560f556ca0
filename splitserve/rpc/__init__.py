"""What the gRPC services share: servers, channels, multiplexing, keys and request checks."""
