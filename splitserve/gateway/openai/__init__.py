"""OpenAI's HTTP API, translated to and from the router's gRPC API."""
